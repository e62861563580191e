package kernel

import (
	"testing"

	"lathe/internal/fingerprint/pinned"
)

// The pinned results of tiny models have contexts too short to depend on these.
func TestLongSpansAreThoseOfThisVersion(t *testing.T) {
	pinned.Check(t, "cuda/spans", LongSpansFrom, LongSpanTokens, ShardSpanTokens)
}
