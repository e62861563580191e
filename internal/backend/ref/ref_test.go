package ref_test

import (
	"testing"

	"lathe/internal/backend/backendtest"
	"lathe/internal/backend/ref"
)

func TestConformance(t *testing.T) { backendtest.Run(t, ref.Compile, 2) }
