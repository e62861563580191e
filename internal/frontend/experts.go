package frontend

import (
	"lathe/internal/engine"
	"lathe/internal/frontend/apierror"
)

// RoutedExperts are the experts that each MoE layer chose for some consecutive tokens.
type RoutedExperts struct {
	engine.Routing
	// Numbers is laid out as [tokens, Layers, TopK].
	Numbers []byte
}

// WantRoutedExperts asks for the routed experts of each choice, from the prompt token at index start on. It does
// nothing unless the server returns them. It must precede the prompts.
func (req *Request) WantRoutedExperts(start int) error {
	if start < 0 {
		return apierror.Invalid("routed_experts_prompt_start", "must not be negative")
	}
	if req.Frontend.Routing.Layers > 0 {
		req.EngineRequest.Experts = true
		req.EngineRequest.ExpertsStart = start
	}
	return nil
}

// RoutedExperts returns the experts of a Collector's choice, or nil if there are none. The last token is never
// computed, so it has no experts.
func (req *Request) RoutedExperts(d *Delta) *RoutedExperts {
	routing := req.Frontend.Routing
	size := (d.Usage.Prompt + d.Usage.Completion - 1 - req.EngineRequest.ExpertsStart) * routing.TokenBytes()
	// A choice without a reply may not have been computed. After a stop string, the engine may have run ahead.
	if !req.EngineRequest.Experts || size < 0 || size > len(d.Experts) {
		return nil
	}
	return &RoutedExperts{routing, d.Experts[:size]}
}

// expertCopies counts the copies of a choice's routed experts that an unstreamed reply holds: the Collector's, the
// dialect's, and the text that is sent.
const expertCopies = 4

// expertBytes returns the memory that the routed experts of some tokens take until the reply has been sent.
func (req *Request) expertBytes(tokens int) int {
	if !req.EngineRequest.Experts {
		return 0
	}
	return expertCopies * tokens * req.Frontend.Routing.TokenBytes()
}
