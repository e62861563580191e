package model

import (
	"maps"
	"slices"
)

// Types has every supported model_type.
var Types = slices.Sorted(maps.Keys(architectures))
