package reply

import (
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
)

// A NullFilter removes from earlier calls the null arguments that a client added. SDKs add one for each optional
// parameter that the model left out.
//
// Qwen XML, GLM and MiniMax write strings without quotes. If a parameter allows strings but not null, the parser
// reads None and null as strings, so the model cannot have written a null there. If the prompt showed that null, the
// model would read it as a string that it had passed.
type NullFilter struct {
	parameters map[string]json.RawMessage // by the tool's name
	resolved   map[string]*tool
}

// NewNullFilter takes tools in OpenAI's chat form. If the format shows each type, the filter removes nothing.
func NewNullFilter(calls CallFormat, tools []json.RawMessage) *NullFilter {
	f := &NullFilter{parameters: map[string]json.RawMessage{}, resolved: map[string]*tool{}}
	if !calls.isTagged() || calls.syntax().tags.typed {
		return f
	}
	for _, text := range tools {
		function := gjson.GetBytes(text, "function")
		name := function.Get("name").Str
		if _, repeated := f.parameters[name]; !repeated {
			f.parameters[name] = json.RawMessage(function.Get("parameters").Raw)
		}
	}
	return f
}

// Apply returns the arguments of a call, which must be a JSON object, without the nulls that were added.
func (f *NullFilter) Apply(name, arguments string) string {
	parameters, known := f.parameters[name]
	if !known {
		return arguments
	}
	if f.resolved[name] == nil {
		f.resolved[name] = &tool{types: resolveTypes(parameters)}
	}
	var kept []string
	for key, value := range gjson.Parse(arguments).ForEach {
		allowed := f.resolved[name].typesOf(key.Str).kinds
		added := value.Type == gjson.Null && allowed&stringKind != 0 && allowed&nullKind == 0
		if !added {
			kept = append(kept, key.Raw+":"+value.Raw)
		}
	}
	return "{" + strings.Join(kept, ",") + "}"
}
