// Package shapes has configs with the sizes of the largest models that Lathe serves, for checks and
// benchmarks on random weights. They follow public descriptions, and are not the released files.
package shapes

import (
	"embed"
	"encoding/json"
	"errors"
	"io/fs"
	"strings"
)

//go:embed *.json
var files embed.FS

// Names lists the models.
func Names() []string {
	names, _ := fs.Glob(files, "*")
	for i := range names {
		names[i] = strings.TrimSuffix(names[i], ".json")
	}
	return names
}

// Config returns a model's config.json, with some members of a JSON object in place of its own.
func Config(name, changes string) []byte {
	var config map[string]json.RawMessage
	text, err := files.ReadFile(name + ".json")
	if err = errors.Join(err, json.Unmarshal(text, &config), json.Unmarshal([]byte("{"+changes+"}"), &config)); err == nil {
		text, err = json.Marshal(config)
	}
	if err != nil {
		panic(err)
	}
	return text
}
