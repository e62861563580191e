package main

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestEveryChatFlagBecomesItsSetting(t *testing.T) {
	const line = "chat --temperature 0.1 --top-p=0.2 --top-k -1 --min-p 0.3 --max-tokens 4 --seed 5 " +
		"--presence-penalty -0.6 --frequency-penalty=-0.7 --repetition-penalty 1.8 --stop a,b --stop c " +
		"--reasoning-effort low --template-date 2026-01-31"
	const want = `{"frequency_penalty":-0.7,"max_tokens":4,"min_p":0.3,"presence_penalty":-0.6,` +
		`"reasoning_effort":"low","repetition_penalty":1.8,"seed":5,"stop":["a,b","c"],"temperature":0.1,` +
		`"template_date":"2026-01-31","top_k":-1,"top_p":0.2}`
	var all commands
	_, err := all.parse(newParser(&all), strings.Fields(line))
	must(t, err)
	settings, err := all.Chat.settings()
	must(t, err)
	if got, _ := json.Marshal(settings); string(got) != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if _, err := all.parse(newParser(&all), []string{"chat", "--seed", "--stats"}); err == nil {
		t.Error("a flag was taken for a number")
	}
}
