package main

import (
	"errors"
	"slices"
	"time"

	"lathe/internal/loader"
)

type serveCommand struct {
	Model string `arg:"" help:"A checkpoint's folder, or its name on the Hugging Face Hub."`
	// Config is declared only for the help. vllmargs has read the file before kong sees the command line.
	Config string `placeholder:"FILE" help:"A YAML file of flags, which the command line overrides."`

	sourceFlags   `embed:"" group:"Model"`
	textFlags     `embed:"" group:"Prompts and replies"`
	logprobsFlags `embed:"" group:"Prompts and replies"`
	imageFlags    `embed:"" group:"Images"`
	httpFlags     `embed:"" group:"HTTP"`
	controlFlags  `embed:"" group:"HTTP"`
	logFlags      `embed:"" group:"Log"`
	tracingFlags  `embed:"" group:"Log"`
	deviceFlag    `embed:""`
	sizeFlags     `embed:""`

	DataParallelSize      count        `default:"1" help:"Data-parallel engines behind this port, each with a whole model on its own devices (-dp)."`
	ServedModelName       []string     `placeholder:"NAME" help:"Model names that requests may use (default: MODEL)."`
	EnablePrefixCaching   bool         `default:"true" negatable:"" help:"Reuse the KV cache of prefixes that were already computed (on by default)."`
	MaxNumQueuedReqs      count        `default:"16384" help:"Max requests that wait or run; further ones get status 429."`
	SchedulingPolicy      string       `default:"priority" enum:"priority,fcfs" help:"One of ${enum}; fcfs ignores the priorities of requests."`
	StepTimeout           timeout      `default:"2m" help:"If a step takes longer, /health and the waiting requests fail; 0 means no limit."`
	EnableCustomAllReduce bool         `help:"All-reduce over peer memory instead of NCCL; pass lathe check on this node first."`
	FastKernels           bool         `default:"true" negatable:"" help:"Use the kernels that only some GPUs have, once a child process has compared them with their plain twins (on by default)."`
	FastKernelTimeout     timeout      `default:"${fast_kernel_timeout}" help:"If one run of a fast kernel takes longer at start-up, it counts as hung, and its twin serves."`
	KVDiskCache           string       `placeholder:"DIR" help:"Also keep the prefix cache in this folder, where it survives restarts."`
	KVDiskCacheBytes      count        `default:"20G" help:"Size of the disk cache."`
	KVEventsConfig        eventsConfig `placeholder:"JSON" help:"Publish KV cache events for a router, as in {\"enable_kv_cache_events\": true, \"endpoint\": \"tcp://*:5557\"}."`
	Threads               count        `placeholder:"N" help:"Compute threads on the CPU (default: one for each core)."`

	// ignored names the vLLM flags that were given and do not apply.
	ignored []string
}

type deviceFlag struct {
	Device string `default:"auto" enum:"auto,cuda,cpu" help:"One of ${enum}; auto means cuda if there is an NVIDIA GPU."`
}

type sourceFlags struct {
	Revision     string     `help:"Branch, tag or commit on the Hub."`
	DownloadDir  string     `placeholder:"DIR" help:"Cache folder for downloads (default: huggingface_hub's)."`
	HFToken      string     `bare:"" placeholder:"TOKEN" help:"Access token for the Hub (default: HF_TOKEN, or the saved token)."`
	LoadFormat   string     `default:"auto" enum:"auto,safetensors,hf,fastsafetensors,instanttensor,runai_streamer,dummy" help:"dummy serves random weights, for benchmarks. The names of vLLM's safetensors loaders all mean auto."`
	HFOverrides  jsonObject `placeholder:"JSON" help:"Changes to config.json."`
	Quantization string     `placeholder:"NAME" help:"Must be the checkpoint's own method, since weights are never converted."`
}

type textFlags struct {
	Tokenizer                 string     `placeholder:"NAME" help:"Take the tokenizer and chat template from this folder or Hub name."`
	TokenizerRevision         string     `placeholder:"REVISION" help:"The tokenizer's branch, tag or commit on the Hub."`
	ChatTemplate              string     `placeholder:"FILE" help:"A Jinja file with the chat template, or the template itself."`
	DefaultChatTemplateKwargs jsonObject `placeholder:"JSON" help:"Template variables that a request may override, as in {\"enable_thinking\": false}."`
	ReasoningParser           string     `placeholder:"NAME" help:"The format of the model's reasoning (default: detected from the chat template)."`
	ToolCallParser            string     `placeholder:"NAME" help:"The format of the model's tool calls (default: detected from the chat template)."`
	GenerationConfig          string     `default:"auto" help:"Sampling defaults: the checkpoint's (auto), neutral ones (vllm), or a folder's generation_config.json."`
	OverrideGenerationConfig  jsonObject `placeholder:"JSON" help:"Changes to the sampling defaults, as in {\"temperature\": 0.5}."`
}

func (f *textFlags) textConfig() loader.TextConfig {
	return loader.TextConfig{
		Tokenizer:           f.Tokenizer,
		TokenizerRevision:   f.TokenizerRevision,
		ChatTemplate:        f.ChatTemplate,
		TemplateVariables:   string(f.DefaultChatTemplateKwargs),
		ReasoningParser:     f.ReasoningParser,
		ToolCallParser:      f.ToolCallParser,
		GenerationConfig:    f.GenerationConfig,
		GenerationOverrides: string(f.OverrideGenerationConfig),
	}
}

// checkFlags finds the mistakes that do not depend on the checkpoint.
func (c *serveCommand) checkFlags() error {
	return errors.Join(c.textConfig().Check(), c.checkSizes(), c.checkEngines(), c.checkHTTP(), c.checkImages(),
		c.checkTracing(), c.checkLogprobs(), c.checkControl())
}

func (c *serveCommand) checkEngines() error {
	switch {
	case c.KVDiskCache != "" && !c.EnablePrefixCaching:
		return errors.New("--kv-disk-cache needs prefix caching; drop one of the two flags")
	case c.DataParallelSize > 64:
		return errors.New("--data-parallel-size must be at most 64")
	case c.EnableCustomAllReduce && slices.Contains(c.ignored, "--disable-custom-all-reduce"):
		return errors.New("--enable-custom-all-reduce contradicts --disable-custom-all-reduce; drop one of them")
	case c.FastKernelTimeout == 0:
		return errors.New("--fast-kernel-timeout must be above 0")
	case c.Threads > 1<<10:
		return errors.New("--threads must be at most 1024")
	}
	return nil
}

func (c *serveCommand) loaderConfig() *loader.Config {
	config := &loader.Config{
		Source: loader.Source{
			Model:         c.Model,
			Revision:      c.Revision,
			DownloadDir:   c.DownloadDir,
			Token:         c.HFToken,
			RandomWeights: c.LoadFormat == "dummy",
			Overrides:     string(c.HFOverrides),
			Dtype:         c.Dtype,
			Quantization:  c.Quantization,
		},
		Text:             c.textConfig(),
		Images:           c.imageConfig(),
		Sizing:           c.sizingOptions(),
		Device:           c.Device,
		Engines:          int(c.DataParallelSize),
		Threads:          int(c.Threads),
		PrefixCaching:    c.EnablePrefixCaching,
		RoutedExperts:    c.EnableReturnRoutedExperts,
		ReplySettings:    c.replySettings(),
		MaxRequests:      int(c.MaxNumQueuedReqs),
		IgnorePriorities: c.SchedulingPolicy == "fcfs",
		StepTimeout:      time.Duration(c.StepTimeout),
		CustomAllReduce:  c.EnableCustomAllReduce,
		DiskDir:          c.KVDiskCache,
		DiskBytes:        int(c.KVDiskCacheBytes),
	}
	config.FastKernels.Disabled = !c.FastKernels
	config.FastKernels.Timeout = time.Duration(c.FastKernelTimeout)
	if events := c.KVEventsConfig; events.Enabled {
		config.EventsEndpoint = events.Endpoint
		config.EventsTopic = events.Topic
	}
	return config
}
