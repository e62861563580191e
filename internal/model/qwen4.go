package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// qwen4Config describes Qwen3.8-Flash-Next. It has Qwen3.5's blocks, and adds gated residual streams, sparse attention
// and n-gram embeddings.
type qwen4Config struct {
	qwen35Config
	OutputGate string `json:"output_gate_type"`
	Streams    int    `json:"hc_count"`
	GateRank   int    `json:"hc_lowrank"`

	IndexHeads   int `json:"indexer_n_heads"`
	IndexKVHeads int `json:"indexer_kv_heads"`
	IndexDim     int `json:"indexer_head_dim"`
	IndexTokens  int `json:"indexer_budget"`
	IndexBlock   int `json:"indexer_compress_ratio"`

	NGramLayers   []int           `json:"ple_layer_ids"` // counted from one
	NGramWidth    int             `json:"ple_embed_dim"`
	NGramTaps     int             `json:"ple_conv_kernel_size"`
	NGramLongest  int             `json:"ngram_size"`
	NGramHeads    int             `json:"heads_per_ngram"`
	NGramRows     int             `json:"ngram_vocab_size_base"`
	NGramMultiple int             `json:"make_ngram_vocab_size_divisible_by"`
	NGramShards   int             `json:"split_ngram_parts"`
	End           json.RawMessage `json:"eos_token_id"`
}

func buildQwen4(config []byte) (*Model, error) {
	c := defaultQwen4()
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	blocks, err := c.blocks(config, ropeDefaults{partial: 1, sections: qwen35Sections})
	if err != nil {
		return nil, err
	}
	norm := blocks.norm
	rope := blocks.attention.Rope
	residual := nn.GatedResidual{Streams: nn.Streams{Count: c.Streams, Hidden: c.Hidden}, Rank: c.GateRank, Norm: norm}
	ngrams, err := c.ngrams(residual, blocks.recurrent)
	err = cmp.Or(c.check(rope), err)
	if err != nil {
		return nil, err
	}
	blocks.delta.SigmoidGate = c.OutputGate == "sigmoid"
	blocks.attention.Indexer = nn.NewBlockIndexer(c.IndexHeads, c.IndexDim, c.IndexTokens, c.IndexBlock, norm, *rope)

	layer := func(s nn.Scope, x *graph.Value, attentionName string, attention nn.Block) *graph.Value {
		x = residual.Around(s.In("attn_hyper_connection"), x, func(x *graph.Value) *graph.Value {
			return attention.Forward(s.In(attentionName), x)
		})
		return residual.Around(s.In("mlp_hyper_connection"), x, func(x *graph.Value) *graph.Value {
			return c.sharedMoE().Forward(s.In("mlp"), x)
		})
	}

	s := nn.Root()
	vocabulary := c.vocabulary()
	x := residual.Spread(s, vocabulary.Embed(s)) // [tokens, streams, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		if block, ok := ngrams[i]; ok {
			x = block.Forward(layerScope(s, i).In("ple"), x)
		}
		name, attention := blocks.attentionOf(i)
		x = layer(layerScope(s, i), x, name, attention)
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, residual.Read(s.In("model.hyper_connection_mixer"), s.GatherOutputRows(x)))

	mtp := &mtpHead{prefix: qwenMTPPrefix}
	mtp.targetHidden = func() *graph.Value { return x }
	mtp.forward = func(hidden *graph.Value) (logits, next *graph.Value) {
		s := s.In("mtp")
		embedding := norm.Of(s.In("pre_fc_norm_embedding"), vocabulary.EmbedNext(s, false))
		embedding = nn.Linear(s.In("fc_embedding"), embedding, c.Hidden, graph.Replicated, false)
		y := residual.Linear(s.In("fc_hidden"), norm.Of(s.In("pre_fc_norm_hidden"), hidden))
		// The embedding is added to every stream.
		y = s.WeightedSum(c.Streams, graph.WeightedSum{In: embedding, GroupSize: c.Hidden, Factor: 1, Addend: y})
		next = s.GatherOutputRows(layer(s.In("layers.0"), y, "self_attn", blocks.attention))
		return vocabulary.Logits(s, residual.Read(s.In("hyper_connection_mixer"), next)), next
	}
	return &Model{Program: s.Program, MaxLen: c.MaxLen, skippedPrefixes: qwenSkippedPrefixes, mtp: mtp,
		trunk: trunk, tower: qwenTower}, nil
}

func defaultQwen4() qwen4Config {
	c := qwen4Config{
		qwen35Config: defaultQwen35(),
		Streams:      4, GateRank: 320,
		NGramTaps: 4, NGramLongest: 3, NGramHeads: 8, NGramRows: 20_000_000, NGramMultiple: 128, NGramShards: 512,
	}
	c.Experts = 512
	c.TopK = 10
	return c
}

func (c *qwen4Config) check(rope *graph.Rope) error {
	err := cmp.Or(
		checkSizes(
			size{"hc_count", c.Streams, 8},
			size{"hc_lowrank", c.GateRank, 1 << 16},
			size{"indexer_kv_heads", c.IndexKVHeads, 1},
		),
		checkIndexer(
			size{"indexer_n_heads", c.IndexHeads, 128},
			size{"indexer_head_dim", c.IndexDim, 256},
			size{"indexer_budget", c.IndexTokens, 1 << 16},
			size{"indexer_compress_ratio", c.IndexBlock, graph.PageTokens},
			c.MaxLen,
		),
	)
	switch {
	case err != nil:
		return err
	case !slices.Contains([]string{"", "silu", "swish", "sigmoid"}, c.OutputGate):
		return unsupported("output_gate_type", strconv.Quote(c.OutputGate), "silu or sigmoid")
	case 2*len(rope.Freqs) > c.IndexDim:
		return fmt.Errorf("indexer_head_dim is %d; it must hold the %d rotary columns", c.IndexDim, 2*len(rope.Freqs))
	}
	return nil
}

// ngrams returns the n-gram block of each layer that has one. The hash heads' table sizes are the consecutive primes
// from NGramRows on.
func (c *qwen4Config) ngrams(residual nn.GatedResidual, recurrent []bool) (map[int]nn.NGrams, error) {
	if len(c.NGramLayers) == 0 {
		return nil, nil
	}
	heads := (c.NGramLongest - 1) * c.NGramHeads
	width := cmp.Or(c.NGramWidth, c.Hidden)
	err := cmp.Or(
		checkSizes(
			size{"ple_embed_dim", width, 1 << 18},
			size{"ple_conv_kernel_size", c.NGramTaps, 16},
			size{"ngram_size less one", c.NGramLongest - 1, 7},
			size{"heads_per_ngram", c.NGramHeads, 64},
			size{"ngram_vocab_size_base", c.NGramRows, 1 << 30},
			size{"make_ngram_vocab_size_divisible_by", c.NGramMultiple, 1 << 20},
			size{"split_ngram_parts", c.NGramShards, 1 << 12},
			size{"the length of ple_layer_ids", len(c.NGramLayers), 16},
		),
		checkMultiple("ple_embed_dim", width, "the n-gram heads", heads),
	)
	if err != nil {
		return nil, err
	}
	ends := []int32{-1}
	parsed := json.Unmarshal(c.End, &ends[0]) == nil || json.Unmarshal(c.End, &ends) == nil
	if !parsed || len(ends) == 0 || ends[0] < 0 {
		return nil, errors.New("eos_token_id must be a token id or a list of them, since n-grams end there")
	}

	blocks := map[int]nn.NGrams{}
	prime := int64(c.NGramRows)
	for _, layer := range slices.Compact(slices.Sorted(slices.Values(c.NGramLayers))) {
		if layer < 1 || layer > c.Layers || !recurrent[layer-1] {
			return nil, fmt.Errorf("ple_layer_ids has %d; it must name layers of linear attention, counted from one",
				layer)
		}
		block := nn.NGrams{Streams: residual.Streams, MaxN: c.NGramLongest, Dim: width / heads,
			Multiple: c.NGramMultiple,
			Shards:   c.NGramShards, End: ends[0], Taps: c.NGramTaps, Norm: residual.Norm}
		for ; len(block.Sizes) < heads; prime++ {
			if big.NewInt(prime).ProbablyPrime(0) { // exact below 2**64
				block.Sizes = append(block.Sizes, prime)
			}
		}
		blocks[layer-1] = block
	}
	return blocks, nil
}
