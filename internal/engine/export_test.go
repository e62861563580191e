package engine

// StepAndDiscard runs one turn of the loop, then empties the streams as prompt readers would.
// It returns how many there are.
func (e *Engine) StepAndDiscard() int {
	if _, err := e.step(); err != nil {
		panic(err)
	}
	for _, s := range e.streams {
		s.results = s.results[:0]
	}
	return len(e.streams)
}
