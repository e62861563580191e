package loader

import (
	"errors"
	"io"
	"time"

	"lathe/internal/chat/reply"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/kvcache/disk"
	"lathe/internal/loader/sizing"
	"lathe/internal/progress"
)

// Config says what to load and how to run it.
type Config struct {
	Source Source
	Text   TextConfig
	Images ImageConfig
	Sizing sizing.Options

	// Device is auto, cuda or cpu.
	Device string
	// Engines is the number of data-parallel engines, at least 1.
	Engines int
	// Threads is the number of compute threads for all CPU ranks together. Zero means one for each core.
	Threads int

	PrefixCaching bool
	// RoutedExperts makes the engines report the experts to which each token was routed.
	RoutedExperts bool
	// MaxRequests bounds the requests that wait or run, in all engines together.
	MaxRequests int
	// IgnorePriorities serves requests first come, first served.
	IgnorePriorities bool
	// StepTimeout is how long a step may take before its engine counts as hung. Zero means no limit.
	StepTimeout time.Duration
	// CustomAllReduce is as in cuda.Options. It has no effect on the CPU or on one GPU.
	CustomAllReduce bool
	FastKernels     FastKernelConfig

	// ReplySettings is plain data with the caller's own settings that change replies. It enters the fingerprint.
	ReplySettings any

	// Controllable sets up Model.Control, at the cost of a copy of the weights in the folder for temporary files.
	Controllable bool

	// DiskDir is the folder of the disk tier, or empty for none. DiskBytes is its size for all engines together.
	DiskDir   string
	DiskBytes int
	// EventsEndpoint is the ZeroMQ address at which KV cache events are published, or empty for none.
	EventsEndpoint string
	EventsTopic    string

	progress *progress.Reporter // set by Load
}

// FastKernelConfig applies to the kernels that only some GPUs have.
type FastKernelConfig struct {
	// Disabled leaves all the work to their plain twins.
	Disabled bool
	// The rest is as in cuda.GuardOptions.
	Timeout time.Duration
	Revoked []string
	Restart func(revoked []string) error
}

// Source says where a checkpoint is and how to read it.
type Source struct {
	// Model is a folder, or a name on the Hugging Face Hub.
	Model string
	// Revision, DownloadDir and Token may be empty for huggingface_hub's defaults.
	Revision, DownloadDir, Token string
	// Progress receives the progress of downloads. It may be nil.
	Progress io.Writer

	// RandomWeights makes up the weights in place of reading them.
	RandomWeights bool
	// Overrides is a JSON object of changes to config.json, or empty.
	Overrides string
	// Dtype and Quantization are vLLM's settings, which are only checked against the checkpoint, since weights are
	// never converted. Empty passes the check.
	Dtype, Quantization string
}

// TextConfig says how text becomes tokens and back. Every field but GenerationConfig may be empty for the default.
type TextConfig struct {
	// Tokenizer is a folder or Hub name to take the tokenizer and chat template from.
	Tokenizer, TokenizerRevision string
	// ChatTemplate is a Jinja template, or the name of a file that holds one.
	ChatTemplate string
	// TemplateVariables is a JSON object of defaults for the chat template's variables.
	TemplateVariables               string
	ReasoningParser, ToolCallParser string
	// GenerationConfig selects the sampling defaults: auto for the checkpoint's, vllm for neutral ones, or a folder
	// with a generation_config.json. GenerationOverrides is a JSON object of changes to them.
	GenerationConfig, GenerationOverrides string
}

// Check finds the mistakes that do not depend on the checkpoint, so that they are reported before any download.
func (c TextConfig) Check() error {
	_, badFormat := c.replyFormat(reply.Format{})
	_, badTemplate := c.templateSource("")
	_, badGeneration := c.generation(checkpoint.Generation{})
	return errors.Join(badFormat, badTemplate, badGeneration)
}

// ImageConfig applies to models that have a vision tower.
type ImageConfig struct {
	// DisabledBecause, if not empty, leaves the tower out. It is the reason that the log and clients are given.
	DisabledBecause string
	// ProcessorOverrides is a JSON object of changes to the image processor's settings, or empty.
	ProcessorOverrides string
	// CacheBytes is the host memory for repeated images. Half holds pixels, and half holds embeddings.
	CacheBytes int
}

func (c *Config) node() sizing.Node {
	return sizing.Node{Engines: c.Engines, Ranks: c.Sizing.Layout.Ranks}
}

// StopTimeout returns how long the engines may take to stop once Run's context ends. A step that hangs cannot be
// interrupted, so the caller should end the process after this time.
func (c *Config) StopTimeout() time.Duration {
	const longestStep = 10 * time.Second
	wait := longestStep
	if c.StepTimeout > 0 {
		wait = min(wait, c.StepTimeout+time.Second)
	}
	if c.DiskDir != "" {
		wait += engine.FlushTime + disk.HangTime
	}
	return wait
}
