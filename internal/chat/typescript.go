package chat

import (
	"slices"
	"strings"

	"lathe/internal/chat/jinja"
)

// Kimi K2.5's chat template expects its tokenizer's Python code to declare the tools in TypeScript, in the variable
// typeScriptVariable. This file writes the same declarations. If a schema has no such form, the variable stays unset,
// as it does in that code, and the template lists the tools in JSON.

const typeScriptVariable = "tools_ts_str"

const typeScriptIndent = "  "

// maxTypeScriptBytes bounds the text that is written for one request, counted again at each level of nesting. Without
// it, the indentation of a deep schema could take gigabytes.
const maxTypeScriptBytes = 16 << 20

// typeScriptTools takes the tools as the template gets them. It reports false if one of them cannot be declared.
func typeScriptTools(tools jinja.List) (string, bool) {
	var declarations []string
	var w typeScriptWriter
	for _, tool := range tools {
		function := asDict(asDict(tool).Get("function"))
		if asDict(tool).Get("type") != "function" || len(function) == 0 {
			continue
		}
		w = typeScriptWriter{definitions: map[string]any{}, written: w.written}
		declarations = append(declarations, w.function(function))
		if w.failed {
			return "", false
		}
	}
	text := "# Tools\n\n## functions\nnamespace functions {\n" + strings.Join(declarations, "\n") + "\n}\n"
	return text, len(declarations) > 0
}

// A typeScriptWriter declares one tool.
type typeScriptWriter struct {
	definitions     map[string]any // the schemas under $defs
	definitionNames []string       // in the order in which they were found
	refersToRoot    bool
	failed          bool
	written         int // see maxTypeScriptBytes; includes the earlier tools
}

// count adds to the bytes that have been written, and reports whether to go on.
func (w *typeScriptWriter) count(bytes int) bool {
	w.written += bytes
	w.failed = w.failed || w.written > maxTypeScriptBytes
	return !w.failed
}

// asDict returns an empty Dict for a value that is not one.
func asDict(value any) jinja.Dict {
	d, _ := value.(jinja.Dict)
	return d
}

// sortedKeys takes an object from JSON.
func sortedKeys(d jinja.Dict) (keys []string) {
	for key := range d {
		keys = append(keys, jinja.Str(key))
	}
	slices.Sort(keys)
	return keys
}

func (w *typeScriptWriter) function(function jinja.Dict) string {
	schema := asDict(function.Get("parameters"))
	var lines []string
	parameters := w.object(schema, "")
	if w.refersToRoot {
		parameters = "parameters"
		lines = append(lines, "interface parameters "+braced(w.properties(schema, typeScriptIndent), ""))
	}
	for _, name := range slices.Clone(w.definitionNames) {
		definition, isObject := w.definitions[name].(jinja.Dict)
		w.failed = w.failed || !isObject
		_, text := w.typeOf(definition, "", "")
		lines = append(lines, w.description(definition, "")+"interface "+name+" "+text)
	}
	declaration := "type " + jinja.Str(function.Get("name")) + " = (_: " + parameters + ") => any;"
	return strings.Join(append(lines, w.description(function, "")+declaration), "\n")
}

// description returns a schema's description as lines of comment.
func (w *typeScriptWriter) description(schema jinja.Dict, indent string) string {
	text, _ := schema.Get("description").(string)
	if text == "" {
		return ""
	}
	var comment strings.Builder
	for line := range strings.SplitSeq(text, "\n") {
		if !w.count(len(indent)) {
			break
		}
		if line != "" {
			comment.WriteString(indent + "// " + line)
		}
		comment.WriteString("\n")
	}
	return comment.String()
}

// typeScriptLimits lists, in sorted order, the keywords that a comment shows for each type.
var typeScriptLimits = map[string][]string{
	"string":  {"maxLength", "minLength", "pattern"},
	"number":  {"maximum", "minimum"},
	"integer": {"maximum", "minimum"},
	"array":   {"maxItems", "minItems"},
}

// typeScriptNames holds how each type is written in a list of types.
var typeScriptNames = map[string]string{
	"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null",
	"object": "{}", "array": "Array<any>",
}

// typeOf returns the lines of comment that go before a schema's type, and the type. Each has its own indentation.
func (w *typeScriptWriter) typeOf(value any, commentIndent, indent string) (comment, text string) {
	if w.failed {
		return "", ""
	}
	defer func() { w.count(len(commentIndent) + len(comment) + len(text)) }()
	schema, isObject := value.(jinja.Dict)
	switch {
	case value == true, isObject && len(schema) == 0:
		return "", "any"
	case value == false:
		return "", "null"
	}
	comment = w.description(schema, commentIndent)
	name, isNamed := schema.Get("type").(string)
	switch {
	case schema.Get("$ref") != nil:
		return comment, w.reference(jinja.Str(schema.Get("$ref")))
	case schema.Get("anyOf") != nil:
		return comment, w.union(schema.Get("anyOf"), func(option any) string {
			_, text := w.typeOf(option, "", indent)
			return text
		})
	case schema.Get("enum") != nil:
		return comment, w.enum(schema)
	case !isNamed:
		return comment, w.union(schema.Get("type"), func(name any) string {
			text, known := typeScriptNames[jinja.Str(name)]
			w.failed = w.failed || !known
			return text
		})
	}

	var limits []string
	for _, keyword := range typeScriptLimits[name] {
		if limit := schema.Get(keyword); limit != nil {
			limits = append(limits, keyword+": "+jinja.Str(limit))
		}
	}
	if limits != nil {
		comment += commentIndent + "// " + strings.Join(limits, ", ") + "\n"
	}
	switch name {
	case "object":
		return comment, w.object(schema, indent)
	case "array":
		return comment, w.array(schema.Get("items"), indent)
	case "integer":
		return comment, "number"
	}
	return comment, name
}

func (w *typeScriptWriter) union(options any, write func(option any) string) string {
	list, isList := options.(jinja.List)
	w.failed = w.failed || !isList
	texts := make([]string, len(list))
	for i, option := range list {
		texts[i] = write(option)
	}
	return strings.Join(texts, " | ")
}

func (w *typeScriptWriter) enum(schema jinja.Dict) string {
	return w.union(schema.Get("enum"), func(value any) string {
		if text, isString := value.(string); isString {
			return `"` + text + `"`
		}
		return jinja.Str(value)
	})
}

func (w *typeScriptWriter) reference(path string) string {
	if path == "#" {
		w.refersToRoot = true
		return "parameters"
	}
	name := path[strings.LastIndex(path, "/")+1:]
	w.failed = w.failed || !strings.HasPrefix(path, "#/$defs/") || w.definitions[name] == nil
	return name
}

func (w *typeScriptWriter) array(items any, indent string) string {
	// Without the mark, a type that a client has named "think" would become the token <think>.
	const open = "Array<" + literalMark
	if items == nil || items == false || items == jinja.None {
		return open + "any>"
	}
	inner := indent + typeScriptIndent
	if !w.hasComment(asDict(items)) {
		_, text := w.typeOf(items, "", indent)
		return open + text + ">"
	}
	comment, text := w.typeOf(items, inner, inner)
	return open + "\n" + comment + inner + text + "\n" + indent + ">"
}

// hasComment reports whether typeOf gives a schema a comment. It does not write the subschemas, because writing each of
// them twice would take exponential time.
func (w *typeScriptWriter) hasComment(schema jinja.Dict) bool {
	has := func(keyword string) bool { return schema.Get(keyword) != nil }
	name, _ := schema.Get("type").(string)
	showsLimits := !has("$ref") && !has("anyOf") && !has("enum")
	return w.description(schema, "") != "" || showsLimits && slices.ContainsFunc(typeScriptLimits[name], has)
}

func (w *typeScriptWriter) object(schema jinja.Dict, indent string) string {
	definitions := asDict(schema.Get("$defs"))
	for _, name := range sortedKeys(definitions) {
		if w.definitions[name] == nil {
			w.definitionNames = append(w.definitionNames, name)
		}
		w.definitions[name] = definitions.Get(name)
	}
	inner := indent + typeScriptIndent
	members := w.properties(schema, inner)
	switch others := schema.Get("additionalProperties"); others {
	case nil, jinja.None:
	case false:
		members = append(members, inner+"[k: string]: never")
	default:
		_, text := w.typeOf(others, "", inner)
		members = append(members, inner+"[k: string]: "+text)
	}
	return braced(members, indent)
}

// properties returns an object's required properties and then its optional ones, each sorted by name.
func (w *typeScriptWriter) properties(schema jinja.Dict, indent string) []string {
	isRequired := map[string]bool{}
	names, _ := schema.Get("required").(jinja.List)
	for _, name := range names {
		isRequired[jinja.Str(name)] = true
	}
	var required, optional []string
	properties := asDict(schema.Get("properties"))
	for _, name := range sortedKeys(properties) {
		comment, text := w.typeOf(properties.Get(name), indent, indent)
		if w.failed {
			return nil
		}
		switch value := asDict(properties.Get(name)).Get("default"); value {
		case nil, jinja.None:
		case true, false:
			comment += indent + "// Default: " + jinja.Str(value) + "\n"
		default:
			comment += indent + "// Default: " + jinja.SortedJSON(value) + "\n"
		}
		if isRequired[name] {
			required = append(required, comment+indent+name+": "+text)
		} else {
			optional = append(optional, comment+indent+name+"?: "+text)
		}
	}
	return append(required, optional...)
}

func braced(members []string, indent string) string {
	if len(members) == 0 {
		return "{}"
	}
	return "{\n" + strings.Join(members, ",\n") + "\n" + indent + "}"
}
