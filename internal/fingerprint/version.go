package fingerprint

// A version goes up whenever the same request, seed and model would get a different reply than before. The tests that
// use package pinned fail until it does.
const (
	// Version covers what all devices share: the reference arithmetic, the sampler, the tokenizer, the rendering of
	// chats, the processing of images, the grammars and the parsing of replies.
	Version = 1
	// CUDAVersion covers the CUDA kernels, where their bits differ from the reference back end's.
	CUDAVersion = 1
)
