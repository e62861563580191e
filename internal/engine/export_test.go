package engine

// StepAndDiscard runs one turn of the loop, then empties the streams as prompt readers would.
func (e *Engine) StepAndDiscard() {
	if _, err := e.step(); err != nil {
		panic(err)
	}
	for _, s := range e.streams {
		s.results = s.results[:0]
	}
}
