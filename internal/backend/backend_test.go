package backend_test

import (
	"bytes"
	"encoding/gob"
	"errors"
	"reflect"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/parallel"
)

// A remote executor behaves as if it were in another process: its batches and results cross as bytes. Its Wait fails if
// the executor behind it has written to a batch.
type remote struct {
	backend.Executor
	inFlight []received
	fields   fieldUse
}

// received is a decoded batch, and its encoding from before the executor saw it.
type received struct {
	batch   *graph.Batch
	encoded []byte
}

func (r *remote) Submit(b *graph.Batch, masks backend.MaskSource) {
	decoded := new(graph.Batch)
	decode(encode(b), decoded)
	r.fields.note(reflect.ValueOf(*decoded))
	r.inFlight = append(r.inFlight, received{decoded, encode(decoded)})
	r.Executor.Submit(decoded, masks)
}

func (r *remote) Wait(result *graph.BatchResult) error {
	var own graph.BatchResult
	if err := r.Executor.Wait(&own); err != nil {
		return err
	}
	oldest := r.inFlight[0]
	r.inFlight = slices.Delete(r.inFlight, 0, 1)
	if !bytes.Equal(encode(oldest.batch), oldest.encoded) {
		return errors.New("the back end wrote to its batch")
	}
	*result = graph.BatchResult{}
	decode(encode(&own), result)
	return nil
}

func encode(value any) []byte {
	var buffer bytes.Buffer
	if err := gob.NewEncoder(&buffer).Encode(value); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}

func decode(encoded []byte, value any) {
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(value); err != nil {
		panic(err)
	}
}

// fieldUse says, for each field of each struct type seen, whether the field has ever had a value other than zero.
type fieldUse map[string]bool

func (u fieldUse) note(v reflect.Value) {
	if v.Kind() == reflect.Struct {
		for field, value := range v.Fields() {
			name := v.Type().Name() + "." + field.Name
			u[name] = u[name] || !value.IsZero()
			u.note(value)
		}
	} else if v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Struct {
		for i := range v.Len() {
			u.note(v.Index(i))
		}
	}
}

// checkRemotely runs the conformance suite through a remote, and compares the results with those of the CPU in this
// process. The cache is F32, so every back end must give the same bits.
func checkRemotely(t *testing.T, compile conformance.Compile, cases ...conformance.Case) fieldUse {
	fields := fieldUse{}
	target := conformance.Target{
		Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
			e, err := compile(p, limits)
			return &remote{Executor: e, fields: fields}, err
		},
		Reference: compileForCPU,
	}
	for _, c := range cases {
		if err := target.Check(c); err != nil {
			t.Error(err)
		}
	}
	return fields
}

func compileForCPU(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
	return cpu.Compile(p, limits, cpu.Options{Threads: 1, ISA: kernel.Available()[0]})
}

func tinyCase(family conformance.Family, window int, mtp bool) conformance.Case {
	shape := conformance.Shape{Vocab: 24, Hidden: 9, MLP: 12, Heads: 4, KVHeads: 2, Dim: 6, Rotary: 2,
		DType: arith.BF16, Family: family, KeyDim: 4, ValueDim: 3, Experts: 5, Window: window}
	return conformance.Case{Shape: shape, Cache: arith.F32, Seed: 1, MTP: mtp}
}

func TestEveryFieldOfABatchCanBeSent(t *testing.T) {
	twoDrafters := tinyCase(conformance.Gated, 0, true)
	twoDrafters.Block = conformance.DFlash
	fields := checkRemotely(t, compileForCPU, tinyCase(conformance.Dense, 40, false), twoDrafters)
	for name, used := range fields {
		if !used {
			t.Errorf("no batch used %s", name)
		}
	}
}

func TestAnEmulatedGPUOnlyReadsItsBatches(t *testing.T) {
	cudatest.Emulate(t)
	gpu, err := cuda.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer gpu.Close()
	checkRemotely(t, func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
		return gpu.Compile(p, limits, cuda.Options{})
	}, tinyCase(conformance.Dense, 0, true))
}

func TestADraftBudgetStopsTheCPUsDraftsOnOneRankAndOnTwo(t *testing.T) {
	program := tinyCase(conformance.Dense, 0, false).Shape.WithDrafter(false)
	limits := backend.Limits{Rows: 8, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 1}
	batch := &graph.Batch{Seqs: []graph.Seq{
		{Open: graph.Open{Tokens: []int32{1}, Limit: 9}, Pages: []int32{0}, Rows: 1, Outputs: 1, DeviceDrafts: 5},
	}}
	free := graph.DraftBudget{MeanAcceptRate: 0.9}
	for i := range free.AcceptRate {
		free.AcceptRate[i] = 0.9
	}
	costlyPass, costlyRow := free, free
	costlyPass.PassCost = 0.7 // the fourth draft promises only 0.9^4 tokens
	costlyRow.RowCost[2] = 1

	for ranks := 1; ranks <= 2; ranks++ {
		programs, err := parallel.Split(program, parallel.Layout{Ranks: ranks})
		if err != nil {
			t.Fatal(err)
		}
		e, err := cpu.CompileRanks(programs, limits, cpu.Options{Threads: 1, ISA: kernel.Available()[0]}, 0)
		if err != nil {
			t.Fatal(err)
		}
		for want, budget := range map[int]graph.DraftBudget{5: free, 3: costlyPass, 2: costlyRow} {
			var result graph.BatchResult
			e.(backend.DraftBudgeter).SubmitWithBudget(batch, nil, &budget)
			if err := e.Wait(&result); err != nil {
				t.Fatal(err)
			}
			if got := len(result.Seqs[0].DeviceDrafts); got != want {
				t.Errorf("%d ranks made %d drafts, want %d", ranks, got, want)
			}
		}
		e.Close()
	}
}
