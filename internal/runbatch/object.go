package runbatch

// An objectScanner tells a whole JSON object on one line from one that was cut short, or that has a hole of zeros. It
// is given the text in pieces, whereas encoding/json needs all of it in memory. It checks only the nesting.
type objectScanner struct {
	// size counts the bytes up to the brace that closes the object.
	size int64

	depth             int
	inString, escaped bool
	closed, damaged   bool
}

// whole reports whether the object has ended, with nothing after it but spaces, a line end or zeros.
func (s *objectScanner) whole() bool { return s.closed && !s.damaged }

// Write never fails.
func (s *objectScanner) Write(p []byte) (int, error) {
	for _, b := range p {
		if s.closed {
			s.damaged = s.damaged || b > ' '
			continue
		}
		s.size++
		switch {
		case b == 0 || b == '\n' || s.depth == 0 && b != '{':
			s.damaged = true
		case s.escaped:
			s.escaped = false
		case b == '"':
			s.inString = !s.inString
		case s.inString:
			s.escaped = b == '\\'
		case b == '{' || b == '[':
			s.depth++
		case b == '}' || b == ']':
			s.depth--
			s.closed = s.depth == 0
		}
	}
	return len(p), nil
}
