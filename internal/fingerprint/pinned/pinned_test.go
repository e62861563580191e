package pinned

import (
	"fmt"
	"strings"
	"testing"
)

func TestAChangedResultNeedsANewVersion(t *testing.T) {
	defer func(old counter) { shared = old }(shared)
	for _, c := range []struct {
		version      int
		ledger, want string
	}{
		{1, "# comment\n\n1 new a\n", "<nil>"},
		{1, "1 new b\n", "a new result"},
		{1, "1 old a\n", "raise fingerprint.Version"},
		{1, "1 old a\n1 new a\n", "needs a higher version"},
		{1, "1 old a\n2 new a\n", "is only 1"},
		{2, "1 old a\r\n2 new a\r\n", "<nil>"},
	} {
		shared.value = c.version
		if got := fmt.Sprint(check(c.ledger, "a", "new")); !strings.Contains(got, c.want) {
			t.Errorf("version %d with %q: %s", c.version, c.ledger, got)
		}
	}
}
