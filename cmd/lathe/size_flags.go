package main

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"lathe/internal/arith"
	"lathe/internal/loader"
	"lathe/internal/loader/sizing"
	"lathe/internal/parallel"
	"lathe/internal/sched"
)

// sizeFlags are shared by serve and plan. A count is zero unless its flag is given.
type sizeFlags struct {
	TensorParallelSize        count `placeholder:"N" help:"Tensor-parallel ranks in each engine: 1, 2, 4 or 8 (-tp)."`
	EnableExpertParallel      bool  `negatable:"" help:"Give each rank whole experts, instead of a slice of every expert (-ep)."`
	DecodeContextParallelSize count `placeholder:"N" help:"Ranks that split an MLA model's KV cache by token (-dcp); 1 copies it to every rank (default: 1 if a GPU then holds two of the longest contexts, or else all)."`

	Dtype                string           `default:"auto" enum:"auto,float32,float,bfloat16,bf16,float16,half" help:"Precision of the KV cache and matmul inputs: 16 bits (auto) or FP32 (float32). Weights are never rounded, so bfloat16 or float16 must be the checkpoint's own."`
	KVCacheDtype         string           `default:"auto" enum:"auto,bfloat16,bf16,fp8,fp8_e4m3" help:"fp8 halves the KV cache, and loses precision; auto follows --dtype."`
	MaxModelLen          contextLength    `placeholder:"N" help:"Max tokens of prompt plus reply (default, auto or -1: the model's limit, or the longest that fits)."`
	MaxNumSeqs           count            `placeholder:"N" help:"Max sequences running at once (default: 256 on a GPU, 128 on the CPU)."`
	MaxNumBatchedTokens  count            `placeholder:"N" help:"Max tokens in one step (default: 4096 on a GPU, 256 on the CPU)."`
	KVCacheMemoryBytes   count            `placeholder:"N" help:"Size of the KV cache on each device (default: the memory that the model leaves on a GPU, or half of it on the CPU)."`
	GPUMemoryUtilization *float64         `placeholder:"F" help:"Share of the GPU's memory to use (default: 0.9, or what is free if that is less)."`
	KVOffloadingSize     *float64         `placeholder:"GiB" help:"Host memory for offloaded KV cache (default: 0 on the CPU; on a GPU, twice its KV cache, up to a quarter of the host's free memory)."`
	StepLatencyGoal      time.Duration    `placeholder:"TIME" help:"Target time for a step while replies stream, which sizes prefill chunks (default: 50ms, or six times the time to read the weights if that is longer)."`
	SpeculativeConfig    speculation      `placeholder:"JSON" help:"Speculative decoding, as in {\"method\": \"mtp\", \"num_speculative_tokens\": 3}. Methods are auto, mtp, self, suffix and none (default: serve chooses the method and the number). {\"model\": NAME} adds a draft model, or an EAGLE-3, DFlash or DSpark drafter. Replies stay the same."`
	UnroundedDrafts      bool             `hidden:"" help:"Leave the drafter's weights as released, for benchmarks."`
	Without              sched.Mechanisms `hidden:"" help:"Scheduling mechanisms to turn off, for benchmarks."`
}

func (f *sizeFlags) checkSizes() error {
	switch {
	case f.MaxNumSeqs > 1<<16:
		return errors.New("--max-num-seqs must be at most 65536")
	case f.MaxNumBatchedTokens > 1<<20:
		return errors.New("--max-num-batched-tokens must be at most 1048576")
	case f.GPUMemoryUtilization != nil && !(*f.GPUMemoryUtilization > 0 && *f.GPUMemoryUtilization <= 1):
		return errors.New("--gpu-memory-utilization must be above 0 and at most 1")
	case f.KVOffloadingSize != nil && !(*f.KVOffloadingSize >= 0 && *f.KVOffloadingSize < 1<<20):
		return errors.New("--kv-offloading-size must be a number of GiB, or 0")
	case f.fp8Cache() && f.float32():
		return errors.New("--kv-cache-dtype fp8 would round what --dtype float32 keeps; drop one of the two flags")
	case f.StepLatencyGoal < 0:
		return errors.New("--step-latency-goal must not be negative")
	}
	return sizing.CheckLayout(f.layout())
}

func (f *sizeFlags) float32() bool  { return loader.CanonicalDtype(f.Dtype) == "float32" }
func (f *sizeFlags) fp8Cache() bool { return strings.HasPrefix(f.KVCacheDtype, "fp8") }

func (f *sizeFlags) layout() parallel.Layout {
	return parallel.Layout{
		Ranks:        cmp.Or(int(f.TensorParallelSize), 1),
		WholeExperts: f.EnableExpertParallel,
		Context:      int(f.DecodeContextParallelSize),
	}
}

func (f *sizeFlags) sizingOptions() sizing.Options {
	cacheType := arith.BF16
	if f.float32() {
		cacheType = arith.F32
	} else if f.fp8Cache() {
		cacheType = arith.FP8
	}
	return sizing.Options{
		Layout:               f.layout(),
		CacheDType:           cacheType,
		MaxModelLen:          int(f.MaxModelLen),
		MaxSeqs:              int(f.MaxNumSeqs),
		MaxBatchedTokens:     int(f.MaxNumBatchedTokens),
		CacheBytes:           int(f.KVCacheMemoryBytes),
		GPUMemoryUtilization: f.GPUMemoryUtilization,
		HostTierGiB:          f.KVOffloadingSize,
		StepLatencyGoal:      f.StepLatencyGoal,
		Speculation:          sizing.Speculation(f.SpeculativeConfig),
		UnroundedDrafts:      f.UnroundedDrafts,
		Without:              f.Without,
	}
}
