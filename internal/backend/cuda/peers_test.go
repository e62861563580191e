package cuda_test

import (
	"strings"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/parallel"
)

const customAllReduceCheck = "ranks/custom-all-reduce"

func TestTheCustomAllReduceGivesNCCLsBits(t *testing.T) {
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_GPUS", "4")
	before := count("flags")
	note, err := runCheck(t, customAllReduceCheck)
	if err != nil || !strings.Contains(note, "NCCL's bits on 4 GPUs") || count("flags") == before {
		t.Errorf("got %q and error %v, with %d flags raised", note, err, count("flags")-before)
	}
}

func TestTheCustomAllReduceIsNotTriedWithoutPeerAccess(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "2")
	t.Setenv("EMULATOR_PEER_ACCESS", "0")
	note, err := runCheck(t, customAllReduceCheck)
	if err != nil || !strings.Contains(note, "GPU 0 has no peer-to-peer access to GPU 1; leave out --enable-custom") {
		t.Errorf("got %q and error %v", note, err)
	}
}

// Every rank gets the same wrong sums, so only the comparison with NCCL can tell.
func TestACustomAllReduceThatAddsInAnotherOrderFailsItsCheck(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "4")
	const first = "float total = addend(0);"
	cuda.ReplaceInKernel(t, "rows_all_reduce.cuh", first,
		"if (own_rank >= 0) return addend(3) + addend(2) + addend(1) + addend(0);"+first)
	if _, err := runCheck(t, customAllReduceCheck); err == nil || !strings.Contains(err.Error(), "different bits") {
		t.Errorf("got error %v", err)
	}
}

// firstRankAlone runs a step on only the first of two ranks. The step's error arrives on the channel.
func firstRankAlone(t *testing.T) (*cuda.Ranks, <-chan error) {
	t.Setenv("EMULATOR_GPUS", "2")
	programs, err := parallel.Split(conformance.Shape{Vocab: 48, Hidden: 32, MLP: 32, Heads: 2, KVHeads: 2, Dim: 16,
		Rotary: 4}.Program(), parallel.Layout{Ranks: 2})
	must(t, err)
	ranks, err := cuda.OpenRanks(0, 2)
	must(t, err)
	e, err := ranks.Compile(programs, backend.Limits{Rows: 8, Outputs: 1, Slots: 1, Pages: 2, Cache: arith.F32},
		cuda.Options{CustomAllReduce: true}, 0)
	must(t, err)
	t.Cleanup(func() {
		ranks.Abort()
		e.Close()
		for _, g := range ranks.GPUs { // Ranks.Close would leave them open, and the emulator's error with them
			g.Close()
		}
	})
	ended := make(chan error, 1)
	go func() {
		ranks.Executors[0].Submit(&graph.Batch{Seqs: []graph.Seq{{Rows: 1, Outputs: 1, Pages: []int32{0},
			Open: graph.Open{Tokens: []int32{1}, Prompt: 1, Limit: 2}}}}, nil)
		ended <- ranks.Executors[0].Wait(new(graph.BatchResult))
	}()
	return ranks, ended
}

func TestAnAbortEndsARankThatWaitsForAPeersFlag(t *testing.T) {
	count := cudatest.Counter(t)
	before := count("flags")
	ranks, ended := firstRankAlone(t)
	for count("flags") == before {
		time.Sleep(time.Millisecond)
	}
	ranks.Abort()
	if err := <-ended; err == nil {
		t.Error("the step succeeded")
	}
}

func TestTheEmulatorFindsAFlagThatIsRaisedAheadOfItsMessage(t *testing.T) {
	cudatest.Emulate(t)
	cuda.ReplaceInKernel(t, "rows_all_reduce.cuh", "__syncthreads();  // each flag's", "// each flag's")
	_, ended := firstRankAlone(t)
	if err := <-ended; err == nil || !strings.Contains(err.Error(), "no barrier between a message") {
		t.Errorf("got error %v", err)
	}
}
