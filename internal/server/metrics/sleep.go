package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"lathe/internal/engine"
)

// reportSleep reports vLLM's gauge of the sleep state. A server that is only paused has 0 for all three states.
func reportSleep(out chan<- prometheus.Metric, s *engine.Stats) {
	desc := prometheus.NewDesc("vllm:engine_sleep_state",
		"Whether the server is generating (awake), or asleep at level 1 (weights_offloaded) or 2 (discard_all).",
		[]string{"sleep_state"}, nil)
	for state, holds := range map[string]bool{
		"awake": !s.Paused, "weights_offloaded": s.SleepLevel == 1, "discard_all": s.SleepLevel == 2,
	} {
		value := 0.0
		if holds {
			value = 1
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, state)
	}
}
