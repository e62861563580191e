package chat

import _ "embed"

//go:embed templates/deepseek_v32.jinja
var deepSeekV32Template string

// BuiltinTemplate returns Lathe's own chat template for a model_type whose checkpoints are released without one, or "".
func BuiltinTemplate(modelType string) string {
	if modelType == "deepseek_v32" {
		return deepSeekV32Template
	}
	return ""
}
