package host

import "lathe/internal/graph"

// Row is one token of the current pass.
type Row struct {
	Token int32
	// Embedding, if not nil, replaces the token's embedding.
	Embedding []float32
	// Index is the row's position in its sequence.
	Index int
	// Images, Pages and State belong to the row's sequence. Pages is its main page table, and Slots.PageTable gives the
	// other tables. State lists its pages of PerSequence state.
	Images       graph.ImageSpans
	Pages, State []int32
	// Before and After count the other rows that the sequence has in this pass.
	Before, After int
	// Log is the index at which a speculative row logs its inputs. It is negative for any other row.
	Log int
	// Logged counts the sequence's rows in earlier draft passes of this step. In the logs they come directly before the
	// rows of this pass. They are not yet in the PerSequence state.
	Logged int
	// Lag is as in graph.Drafter.Lag.
	Lag int

	seq int // the index of its sequence in the batch
}

// Run is the rows that one sequence has in the current pass.
type Run struct {
	First, Rows int // in Slots.Rows
	// Accepted is how many of the rows are kept, which leaves out the rows of rejected drafts. It is set after the
	// target pass.
	Accepted int
}

// ContextLen returns how many tokens a row may attend to, before a sliding window or a sparse indexer narrows them.
func (r *Row) ContextLen(op *graph.Attention) int {
	if op.NonCausal {
		return r.Images[0].Len()
	}
	if op.Bidirectional {
		return r.Index + r.After + 1
	}
	return r.Index + 1
}

// PageTable returns one of the page tables of a row's sequence, by its number.
func (s *Slots) PageTable(row *Row, table int) []int32 {
	if table == graph.MainTable {
		return row.Pages
	}
	return s.seqs[row.seq].windowTables[table-1]
}

// Token returns the token that is back positions before row r, or -1 if that is before the sequence's start.
func (s *Slots) Token(r, back int) int32 {
	row := &s.Rows[r]
	if back > row.Index {
		return -1
	}
	return s.seqs[row.seq].Tokens[row.Index-back]
}

// Experts returns where the routers report the experts of row r of the target pass.
func (s *Slots) Experts(r int) []uint16 {
	row := &s.Rows[r]
	return s.seqs[row.seq].result.Experts[row.Before*s.expertsPerRow:][:s.expertsPerRow]
}

func (s *Slots) clearPass() {
	s.Rows = s.Rows[:0]
	s.Runs = s.Runs[:0]
	s.Outputs = s.Outputs[:0]
}

// A runShape says which rows a sequence has in a pass.
type runShape struct {
	offset  int // from the sequence's computed tokens to the first row
	rows    int
	outputs int // how many of the rows, counting from the last, are output rows
	spare   int // the rows at the end that outputs does not count
	lead    int // as in graph.Drafter.Lead
	lag     int // as in graph.Drafter.Lag
}

// addRun adds a sequence's rows to the current pass.
func (s *Slots) addRun(q *seqStep, shape runShape) {
	s.Runs = append(s.Runs, Run{First: len(s.Rows), Rows: shape.rows})
	for r := range shape.rows {
		offset := shape.offset + r
		row := Row{
			Token:  q.Tokens[q.Computed+offset+shape.lead],
			Index:  q.Computed + offset,
			Images: q.Images,
			Pages:  q.pages,
			State:  q.State,
			Before: r,
			After:  shape.rows - 1 - r,
			Log:    -1,
			Logged: shape.offset,
			Lag:    shape.lag,
			seq:    q.index,
		}
		if q.firstLog >= 0 {
			row.Log = q.firstLog + offset
		}
		if offset < len(q.Embeddings) && shape.lead == 0 {
			row.Embedding = q.Embeddings[offset]
		}
		if after := row.After - shape.spare; after >= 0 && after < shape.outputs {
			s.Outputs = append(s.Outputs, len(s.Rows))
		}
		s.Rows = append(s.Rows, row)
	}
}
