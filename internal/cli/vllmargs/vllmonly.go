package vllmargs

import "strings"

// A vllmOnlyFlag is a flag that vLLM has and Lathe lacks.
type vllmOnlyFlag struct {
	kind Kind
	// refusal is the reason why the flag is refused, unless its value is empty, false or in allowed. A flag without a
	// refusal is ignored, and remark is added to its name in the warning.
	refusal, remark string
	allowed         []string
}

// table has the flags of vLLM 0.33 to 0.36, and older flags that vLLM's recipes still use. Each entry is one of:
//
//	name        a switch
//	name=       a flag with a value
//	name=a|b    the same, where the values a and b change nothing and are allowed
//	name{}      a flag with a JSON object
//	name...     a flag with several values
//	name.key    a key of a JSON flag, which is refused although the rest of that flag is ignored
var table = []struct{ refusal, remark, flags string }{
	{remark: " (no code from a checkpoint is ever run)", flags: `trust-remote-code`},
	{remark: " (only a request's own seed fixes its reply)", flags: `seed=`},

	// What Lathe always does, or decides for itself.
	{flags: `
		enable-auto-tool-choice enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking
		enable-chunked-prefill async-scheduling async-scheduling-depth= tokenizer-mode= model-impl=
		structured-outputs-config{} reasoning-config{} guided-decoding-backend= use-fp64-gumbel stream-interval=
		max-tokenize-tokens= h11-max-incomplete-event-size= h11-max-header-count= watchdog-config{}
		fail-on-environ-validation`},
	// Compilation and kernels.
	{flags: `
		enforce-eager compilation-config{} optimization-level= performance-mode= cudagraph-capture-sizes...
		max-cudagraph-capture-size= kernel-config{} ir-op-priority{} enable-flashinfer-autotune monokernel
		attention-config{} attention-backend= moe-backend= linear-backend= sparse-indexer-topk-backend=
		gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= mamba-backend= mamba-prefill-backend=
		mamba-ssu-algorithm= mamba-cache-philox-rounds= disable-cascade-attn additional-config{} engram-config{}
		jit-monitor-mode= jit-monitor-verbose`},
	// Scheduling.
	{flags: `
		max-num-scheduled-tokens= max-num-active-seqs= max-num-queued-tokens= max-num-inflight-kv-loads=
		max-async-kv-loads-per-step= long-prefill-token-threshold= long-prefill-token-threshold-adaptive
		scheduler-reserve-full-isl watermark= prefill-schedule-interval= cache-aware-admission-window=
		cache-aware-admission-threshold=`},
	// Memory.
	{flags: `
		block-size= num-gpu-blocks-override= swap-space= enable-extensible-kv-cache disable-hybrid-kv-cache-manager
		prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill
		swa-bounded-replay mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint use-replayssm
		replayssm-buffer-len= kv-offloading-backend= offload-backend= cpu-offload-gb= cpu-offload-params...
		offload-group-size= offload-num-in-group= offload-prefetch-step= offload-params... enable-cumem-allocator
		sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names...
		checkpoint-prepare-on-startup`},
	// Loading.
	{flags: `
		code-revision= allow-deprecated-quantization safetensors-load-strategy= safetensors-prefetch-num-threads=
		safetensors-prefetch-block-size= shuffle-safetensors-files model-loader-extra-config{} ignore-patterns...
		use-tqdm-on-load pt-load-map-location{} max-parallel-loading-workers=`},
	// Processes, and how several devices would work together.
	{flags: `
		api-server-count= renderer-num-workers= distributed-executor-backend= distributed-timeout-seconds=
		cpu-distributed-timeout-seconds= master-addr= master-port= numa-bind numa-bind-nodes... numa-bind-cpus...
		ray-workers-use-nsight disable-custom-all-reduce enable-nccl-comm-suspend enable-shm-tensor-arena
		enable-ep-weight-filter enable-eplb eplb-config{} expert-placement-strategy= all2all-backend=
		elastic-ep-max-dp-size= enable-hc-sp enable-batch-sharded-sampling enable-dbo ubatch-size= dbo-schedule=
		dbo-decode-token-threshold= dbo-prefill-token-threshold= dcp-comm-backend= dcp-q-replicate
		dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= pp-microbatch-min-tokens= data-parallel-address=
		data-parallel-rpc-port= data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds=
		data-parallel-supervisor-port= dp-sync-interval= dp-supervisor-probe-interval-s=
		dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= disable-nccl-for-dp-synchronization
		enable-fault-tolerance fault-tolerance-config{} headless-client-handshake-address=`},
	// The tuning of multimodal processing, and the settings for audio and video, which no request may hold.
	{flags: `
		allowed-local-media-path= media-io-kwargs{} trust-request-mm-kwargs mm-processor-cache-type=
		mm-processor-device= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
		mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
		mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= mm-tensor-ipc= mm-tensor-refs-config{}
		mm-ipc-gpu-memory-gb= mm-device-do-normalize interleave-mm-strings skip-mm-profiling video-pruning-rate=
		video-pruning-method= disable-chunked-mm-input encoder-cache-size= ec-manager-config{} ec-events-config{}`},
	// The tuning of features that are refused below.
	{flags: `
		max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= max-lora-cls-labels= lora-dtype=
		lora-split-k-reduction= lora-target-modules... fully-sharded-loras specialize-active-lora
		enable-tower-connector-lora enable-lora-embedding-modules enable-mixed-moe-lora-format
		enable-moe-shared-loras enable-flash-late-interaction cohere-is-reasoning-model cohere-format=`},
	// Logs, traces and pages about the server.
	{flags: `
		uvicorn-log-level= logging-config{} log-config-file= disable-access-log-for-endpoints= enable-log-requests
		enable-log-outputs enable-log-deltas max-log-len= log-error-stack aggregate-engine-logging
		enable-logging-iteration-details show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample=
		cudagraph-metrics enable-mfu-metrics custom-histogram-buckets{} enable-per-request-metrics
		per-request-spec-decode-metrics= collect-detailed-traces...
		enable-layerwise-nvtx-tracing profiler-config{} fingerprint-mode= fingerprint-value= disable-fastapi-docs
		enable-offline-docs enable-tokenizer-info-endpoint`},

	{refusal: "use --tensor-parallel-size", flags: `pipeline-parallel-size=1 prefill-context-parallel-size=1`},
	{refusal: "a server runs on one node; put several behind a router", flags: `
		nnodes=1 node-rank=0 data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0
		data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep
		headless`},
	{refusal: "choose GPUs with CUDA_VISIBLE_DEVICES", flags: `device-ids=0`},
	{refusal: "the whole KV cache follows --kv-cache-dtype", flags: `
		attention-config.indexer_kv_dtype=auto|bfloat16|bf16 kv-cache-dtype-skip-layers...`},
	{refusal: "recurrent state is not rounded", flags: `
		mamba-cache-dtype=auto|float32 mamba-ssm-cache-dtype=auto|float32 enable-mamba-cache-stochastic-rounding`},
	{refusal: "weights are never rounded", flags: `quantization-config{}`},
	{refusal: "only text generation is served", flags: `
		runner=auto|generate convert=auto|none pooler-config{} diffusion-config{} mm-encoder-only enable-mm-embeds
		enable-prompt-embeds skip-tokenizer-init tokens-only`},
	{refusal: "merge the adapter into the checkpoint", flags: `enable-lora lora-modules... default-mm-loras{}`},
	{refusal: "Python plug-ins cannot run", flags: `
		middleware= logits-processors... io-processor-plugin= tool-parser-plugin= reasoning-parser-plugin=
		structured-outputs-config.reasoning_parser_plugin= model-class-overrides{} scheduler-cls= worker-cls=auto
		worker-extension-cls= tool-server=`},
	{refusal: "the model's own config.json is read; see --hf-overrides", flags: `
		hf-config-path= config-format=auto|hf disable-sliding-window`},
	{refusal: "use --reasoning-parser", flags: `structured-outputs-config.reasoning_parser=`},
	{refusal: "it changes prompts in a way that is not implemented", flags: `
		chat-template-content-format=auto|string trust-request-chat-template exclude-tools-when-tool-choice-none
		reasoning-effort-map{} anthropic-disabled-thinking-effort=auto`},
	{refusal: "it changes replies in a way that is not implemented", flags: `
		masked-token-ids... watermark-config{} response-role=assistant
		enable-force-include-usage return-sampling-mask
		aux-output-config{} enable-trace-replay tool-strict-level=auto reasoning-config.reasoning_start_str=<think>
		reasoning-config.reasoning_end_str=</think> structured-outputs-config.disable_any_whitespace
		structured-outputs-config.disable_additional_properties structured-outputs-config.enable_in_reasoning`},
	{refusal: "the KV cache and weights are not shared with other processes", flags: `
		kv-transfer-config{} ec-transfer-config{} weight-transfer-config{} enable-scale-out`},
	{refusal: "only HTTP is served, on a TCP port", flags: `uds= grpc grpc-port=`},
	{refusal: "TLS uses Go's cipher suites, and reads its files only at startup",
		flags: `ssl-ciphers= enable-ssl-refresh`},
}

var vllmOnly = readTable()

func readTable() map[string]vllmOnlyFlag {
	flags := map[string]vllmOnlyFlag{}
	for _, group := range table {
		for entry := range strings.FieldsSeq(group.flags) {
			f := vllmOnlyFlag{refusal: group.refusal, remark: group.remark}
			name, allowed, hasValue := strings.Cut(entry, "=")
			switch {
			case hasValue:
				f.kind = Value
				f.allowed = strings.Split(allowed, "|")
			case strings.HasSuffix(name, "{}"):
				f.kind = Object
			case strings.HasSuffix(name, "..."):
				f.kind = List
			}
			flags[strings.TrimRight(name, "{}.")] = f
		}
	}
	return flags
}
