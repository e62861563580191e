package cuda

import (
	"bytes"
	"errors"
	"fmt"
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// VerifyMatmuls checks the baseline matmul kernel against float64, and every other one that the card supports
// against the baseline's bits. No model is involved, so an error here is the first to look into.
func (g *GPU) VerifyMatmuls() error {
	// No tile size divides the rows or the outputs, and the inputs take every pipeline round all its stages. The
	// narrow matrix has several chains.
	usual := matmulShape{maxRows: 133, outputs: 2 * 139, inputs: 5*256 - 3}
	narrow := matmulShape{maxRows: 19, outputs: 21, inputs: 7*512 - 3}
	return errors.Join(g.verifyMatmul(usual, arith.BF16, false, matmulKernels),
		g.verifyMatmul(usual, arith.BF16, true, matmulKernels),
		g.verifyMatmul(narrow, arith.BF16, false, matmulKernels),
		g.verifyMatmul(usual, arith.F16, false, nil))
}

func (g *GPU) verifyMatmul(size matmulShape, operands arith.DType, gated bool, candidates []matmulKernel) error {
	rows, outputs, inputs := size.maxRows, size.outputs, size.inputs
	m := &matmul{x: newMatrix(rows, inputs, operands), weights: newMatrix(outputs, inputs, operands),
		out:         newMatrix(rows, outputs, arith.F32),
		matmulShape: matmulShape{outputs: outputs, inputs: inputs, operands: operands, result: arith.F32, gated: gated}}
	if gated {
		m.result = operands
		m.out = newMatrix(rows, outputs/2, operands)
	}
	c := matmulChoice{baseline: matmulBaseline, candidates: candidates}
	kernels := c.offered(g.Device, m, buckets(4096)...)
	specs := []kernel.Spec{randomKernel(operands)}
	for _, k := range kernels {
		specs = append(specs, k.kernel(m))
	}
	if err := g.load(specs...); err != nil {
		return err
	}

	q := g.newQueue()
	defer q.Close()
	live := &buffer{size: 4}
	allocate(q, live, m.x.buffer, m.weights.buffer, m.out.buffer)
	m.live = live.address
	write(q, live.at, int32(rows))
	x := probeInputs[operands]
	weights := probeInputs[operands]
	weights.Seed++
	randomize(q, m.x, rows, x)
	randomize(q, m.weights, outputs, weights)

	var baseline driver.Pinned
	for _, k := range kernels {
		got := q.Pin(m.out.size)
		q.Zero(m.out.at, m.out.size)
		m.run(q, k, rows)
		q.Download(got, m.out.at)
		switch err := q.Finish(); {
		case err != nil:
			return fmt.Errorf("%v %v, %v: %w", operands, m, k, err)
		case baseline == nil:
			baseline = got
		case !bytes.Equal(got, baseline):
			return fmt.Errorf("%v %v: %v and %v give different bits", operands, m, k, matmulBaseline)
		}
	}
	return m.compare(baseline, rows, x, weights)
}

// compare checks a result against float64. It allows for the tensor cores, which truncate a sum after every 16 inputs.
func (m *matmul) compare(got []byte, rows int, inputs, matrix graph.Random) error {
	numbers := func(source graph.Random, rows int) []float32 {
		all, _ := (&graph.Weight{Shape: []int{rows, m.inputs}, DType: m.operands, Data: source}).Floats() // cannot fail
		return all
	}
	x := numbers(inputs, rows)
	weights := numbers(matrix, m.outputs)
	dot := func(row, output int) (sum, slack float64) {
		for i := range m.inputs {
			term := float64(x[row*m.inputs+i]) * float64(weights[output*m.inputs+i])
			sum += term
			slack += math.Abs(term) * 4e-6
		}
		return sum, slack
	}
	for row := range rows {
		for column := range m.out.width {
			want, slack := dot(row, column)
			if m.gated {
				up, upSlack := dot(row, m.out.width+column)
				silu := want / (1 + math.Exp(-want))
				want = silu * up
				slack = 1.1*slack*math.Abs(up) + math.Abs(silu)*(upSlack+math.Abs(up)/250) // with BF16's rounding
			}
			if v := m.result.Load(got, row*m.out.stride+column); !(math.Abs(float64(v)-want) <= slack) {
				return fmt.Errorf("%v %v: row %d, column %d is %v, and should be %v", m.operands, m, row,
					column, v, want)
			}
		}
	}
	return nil
}
