package loader

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"lathe/internal/arith"
	"lathe/internal/chat/reply"
	"lathe/internal/fingerprint"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Identity tells apart any two servers that could answer the same request differently.
type Identity struct {
	// Fingerprint is every reply's system_fingerprint.
	Fingerprint string
	// Commit is the checkpoint's commit on the Hub, or empty if that is not known.
	Commit string
}

// Identity describes the weights that are being served now.
func (m *Model) Identity() Identity { return *m.identity.Load() }

// identify gives the model and its engines the identity of the weights that the devices hold, whose hash comes from
// hashPrograms. No request may be running.
func (m *Model) identify(programs []programHash, commit string) {
	settings := m.replySettings()
	settings.Programs = programs
	identity := &Identity{Fingerprint: fingerprint.Of(settings), Commit: commit}
	for _, w := range m.workers {
		w.engine.SetFingerprint(identity.Fingerprint)
	}
	m.identity.Store(identity)
}

type programHash = [sha256.Size]byte

// replySettings is all that a reply depends on, other than its request.
type replySettings struct {
	Version int
	// Programs has a hash for each rank, and one for any vision tower. These cover the weights, the config with its
	// overrides, the scales of an FP8 KV cache, and the parallel layout.
	Programs []programHash
	// Devices has the kinds of device. There is more than one only if the engines have different GPUs.
	Devices []string
	Cache   arith.DType
	// MaxLen ends a reply that has no other limit, and says where a prompt is truncated.
	MaxLen int

	Tokenizer         [sha256.Size]byte
	Template          string
	SpecialTokens     map[string]string
	TemplateVariables map[string]string
	Format            reply.Format
	Sampling          sample.Params
	MaxNewTokens      int

	ImageToken     int32
	ImageProcessor any
	// Other is Config.ReplySettings.
	Other any
}

// collectReplySettings returns a function that gives all the settings but Programs. The tokenizer is hashed in the
// background, while the weights load.
func (c *Config) collectReplySettings(m *Model) func() replySettings {
	s := replySettings{
		Version:           fingerprint.Version,
		Devices:           m.device.kinds(),
		Cache:             c.Sizing.CacheDType,
		MaxLen:            m.MaxLen,
		TemplateVariables: map[string]string{},
		Format:            m.Format,
		Sampling:          m.Sampling,
		MaxNewTokens:      m.MaxNewTokens,
		Other:             c.ReplySettings,
	}
	s.Sampling.StopTokens = slices.Compact(slices.Sorted(slices.Values(s.Sampling.StopTokens)))
	if m.Template != nil {
		s.Template, s.SpecialTokens = m.Template.Source()
		// A token that the template never names has no effect. Trainers often set one, pad_token, before they save.
		s.SpecialTokens = maps.Clone(s.SpecialTokens)
		maps.DeleteFunc(s.SpecialTokens, func(name, _ string) bool { return !strings.Contains(s.Template, name) })
	}
	for name, value := range m.TemplateVariables {
		// The order of the keys within a value is kept, because a template can print them.
		var compact bytes.Buffer
		_ = json.Compact(&compact, value) // it was decoded from valid JSON
		s.TemplateVariables[name] = compact.String()
	}
	if v := m.Vision; v != nil {
		s.ImageToken = v.Token
		s.ImageProcessor = v.Processor.Settings()
	}
	complete := sync.OnceValue(func() replySettings {
		s.Tokenizer = m.Tokenizer.Hash()
		return s
	})
	go complete()
	return complete
}

// watchWeights hashes the weights of some programs as they are read from now on. It leaves out the drafter's weights,
// which cannot change a reply, unless the disk tier holds KV cache that depends on them.
func (c *Config) watchWeights(programs []*graph.Program) *fingerprint.Weights {
	var weights fingerprint.Weights
	for _, p := range programs {
		for _, w := range p.Weights {
			if !w.Draft || c.DiskDir != "" && drafterHasKVCache(p) {
				weights.Watch(w)
			}
		}
	}
	return &weights
}

// hashPrograms hashes each program without its drafter, once the devices have read the weights.
func hashPrograms(weights *fingerprint.Weights, programs []*graph.Program) ([]programHash, error) {
	hashes := make([]programHash, len(programs))
	var group errgroup.Group
	for i, p := range programs {
		group.Go(func() (err error) {
			hashes[i], err = weights.Hash(p.Ops)
			return err
		})
	}
	return hashes, group.Wait()
}
