package cudatest_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/backend/cuda/driver"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// matrix holds small integers, so that every sum is exact and a result must equal float64's.
type matrix struct {
	rows, columns int
	values        []float64
}

func randomMatrix(rows, columns int) matrix {
	random := rand.New(rand.NewPCG(uint64(rows), uint64(columns)))
	m := matrix{rows, columns, make([]float64, rows*columns)}
	for i := range m.values {
		m.values[i] = float64(random.IntN(9) - 4)
	}
	return m
}

func (m matrix) transposed() matrix {
	t := matrix{m.columns, m.rows, make([]float64, len(m.values))}
	for i, v := range m.values {
		t.values[i%m.columns*m.rows+i/m.columns] = v
	}
	return t
}

func (m matrix) times(other matrix) matrix {
	product := matrix{m.rows, other.columns, make([]float64, m.rows*other.columns)}
	for i := range product.values {
		for k := range m.columns {
			product.values[i] += m.values[i/other.columns*m.columns+k] * other.values[k*other.columns+i%other.columns]
		}
	}
	return product
}

func toBF16(v float64) uint16 {
	bits := math.Float32bits(float32(v))
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

func (m matrix) rounded() matrix {
	r := matrix{m.rows, m.columns, nil}
	for _, v := range m.values {
		r.values = append(r.values, float64(math.Float32frombits(uint32(toBF16(v))<<16)))
	}
	return r
}

func (m matrix) equals(values []float32) bool {
	return slices.EqualFunc(m.values, values, func(want float64, got float32) bool { return want == float64(got) })
}

func (m matrix) upload(s *driver.Stream) driver.Address {
	var numbers []uint16
	for _, v := range m.values {
		numbers = append(numbers, toBF16(v))
	}
	return upload(s, numbers...)
}

func (m matrix) uploadTiled(s *driver.Stream, boxRows int) driver.TiledMatrix {
	return driver.TiledMatrix{Data: m.upload(s), Rows: m.rows, RowBytes: 2 * m.columns, Pitch: 2 * m.columns,
		BoxRows: boxRows}
}

// openStream returns a stream on a new context, since a kernel's error spoils its context.
func openStream(t *testing.T) *driver.Stream {
	device := must(driver.Open(0))
	s := device.NewStream()
	t.Cleanup(func() {
		s.Close()
		device.Close()
	})
	return s
}

func upload[T any](s *driver.Stream, values ...T) driver.Address {
	size := binary.Size(values)
	staged, address := s.Pin(size), s.Alloc(size)
	copy(driver.View[T](staged), values)
	s.Upload(address, staged)
	return address
}
