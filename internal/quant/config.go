package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"lathe/internal/arith"
)

// Config describes the quantized tensors of a checkpoint.
//
// Its rules predict each module's format. A checkpoint's own tensors have the last word, because publishers' lists of
// modules are often incomplete, but they must be in one of the config's formats.
type Config struct {
	// QuantizedTables predicts that n-gram tables are FP8, with one scale each.
	QuantizedTables bool

	rules   []rule
	formats []Format // each format that a rule has, and any others that the method allows
	// patternBytes is the length of all the rules' patterns.
	patternBytes int
}

// A rule gives a format to some modules. The zero Format leaves them unquantized.
type rule struct {
	modules selector
	format  Format
}

// add appends a rule. The first rule that selects a module decides its format.
func (c *Config) add(modules selector, format Format) {
	c.rules = append(c.rules, rule{modules, format})
	c.allow(format)
}

func (c *Config) allow(format Format) {
	if format.Quantized() && len(c.formats) <= maxFormats && !slices.Contains(c.formats, format) {
		c.formats = append(c.formats, format)
	}
}

// maxFormats and maxRules bound the work that a config can cause for each module.
const maxFormats, maxRules = 64, 1 << 13

// Format predicts the format of a module, given its name in the checkpoint.
func (c *Config) Format(module string) Format {
	q := newQuery(module)
	for _, r := range c.rules {
		if r.modules(q) {
			return r.format
		}
	}
	return Format{}
}

// Candidates returns the formats that a quantized module may have. The predicted one comes first.
func (c *Config) Candidates(module string) []Format {
	if len(c.formats) > 1 {
		if predicted := c.Format(module); predicted.Quantized() {
			return slices.Concat([]Format{predicted}, c.formats)
		}
	}
	return c.formats
}

// A Decoder unmarshals a model's config.json into v.
type Decoder func(v any) error

// A reader adds the rules of one quant_method to a Config. Its Decoder unmarshals the quantization_config. If Lathe
// does not implement the variant that it finds, the reader returns an unsupported error.
type reader func(c *Config, decode Decoder, dtype arith.DType) error

// readers maps each method, as CanonicalMethod spells it, to its reader.
var readers = map[string]reader{
	"fp8":                readFP8,
	"fbgemm_fp8":         readFBGEMM,
	"mxfp4":              readMXFP4,
	"modelopt":           readModelOpt,
	"compressed-tensors": readCompressedTensors,
	"awq":                readAWQ,
	"gptq":               readGPTQ,
	"auto-round":         readAutoRound,
}

// methodAliases has other spellings of quant_method, and vLLM's names for the kernels that serve a method.
var methodAliases = map[string]string{
	"modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt",
	"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors",
	"auto_awq": "awq", "awq_marlin": "awq",
	"auto_gptq": "gptq", "gptq_marlin": "gptq",
	"auto_round": "auto-round", "intel/auto-round": "auto-round", "inc": "auto-round",
	"gpt_oss_mxfp4": "mxfp4",
}

// CanonicalMethod returns the usual spelling of a quant_method, or of a value of vLLM's --quantization.
func CanonicalMethod(name string) string {
	name = strings.ToLower(name)
	return cmp.Or(methodAliases[name], name)
}

// unsupported names a setting that Lathe does not implement, as a phrase such as `the method "hqq"`.
type unsupported string

func (u unsupported) Error() string { return string(u) }

func unsupportedf(format string, args ...any) error { return unsupported(fmt.Sprintf(format, args...)) }

const remedy = "use the model's BF16, F16 or F32 release, or one in FP8, NVFP4, MXFP4, INT4 or INT8"

// ReadConfig reads the quantization settings of a model whose config.json declares the given dtype. It returns nil if
// the model is not quantized. For a format that Lathe does not implement, it returns an error that names the setting.
func ReadConfig(decode Decoder, dtype string) (*Config, error) {
	var c struct {
		Quantization map[string]json.RawMessage `json:"quantization_config"`
		Compression  map[string]json.RawMessage `json:"compression_config"` // older releases of compressed-tensors
		MLX          any                        `json:"quantization"`
	}
	if err := decode(&c); err != nil {
		return nil, err
	}
	mlx, _ := c.MLX.(map[string]any)
	switch {
	case mlx["bits"] != nil:
		return nil, fmt.Errorf("quantization describes MLX weights, which are not supported; %s", remedy)
	case len(c.Quantization) > 0:
		return readSection("quantization_config", c.Quantization, dtype)
	case len(c.Compression) > 0:
		return readSection("compression_config", c.Compression, dtype)
	case strings.Contains(dtype, "float8") || strings.Contains(dtype, "float4") || strings.Contains(dtype, "int"):
		return nil, fmt.Errorf("dtype is %q, and no quantization_config gives block scales; %s", dtype, remedy)
	}
	return nil, nil
}

// methodSettings are the fields of quantization_config that say which reader to use.
type methodSettings struct {
	Method string `json:"quant_method"`
	// NVIDIA's ModelOpt names its format in quant_algo, at one of two depths.
	Algorithm string                     `json:"quant_algo"`
	ModelOpt  map[string]json.RawMessage `json:"quantization"`
	// AWQBits is in the files of early AWQ releases, which have no quant_method.
	AWQBits int `json:"w_bit"`
	// File is set by package checkpoint if the settings came from a file other than config.json.
	File string `json:"source_file"`
}

func (s *methodSettings) method(section string) string {
	switch {
	case s.Algorithm != "" || s.ModelOpt["quant_algo"] != nil:
		return "modelopt"
	case s.Method != "":
		return CanonicalMethod(s.Method)
	case section == "compression_config":
		return "compressed-tensors"
	case s.AWQBits != 0:
		return "awq"
	case s.File == "quantize_config.json":
		return "gptq"
	}
	return ""
}

// readSection reads the member of config.json that has the given name.
func readSection(section string, members map[string]json.RawMessage, dtype string) (*Config, error) {
	text, err := json.Marshal(members)
	if err != nil {
		return nil, err
	}
	decode := func(v any) error { return json.Unmarshal(text, v) }
	var settings methodSettings
	config := &Config{}
	err = decode(&settings)
	if err == nil {
		err = config.read(settings.method(section), decode, dtype)
	}
	if err == nil {
		return config, nil
	}
	source := section
	if settings.File != "" {
		source = settings.File + ", beside it,"
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		setting := goNames.ReplaceAllString(wrong.Field, "")
		return nil, fmt.Errorf("%s has %s of the wrong type (%s); correct it or download the file again",
			source, setting, wrong.Value)
	}
	return nil, fmt.Errorf("%s has %w, which is not supported; %s", source, err, remedy)
}

// goNames matches the names of embedded Go structs in a field's path, which mean nothing to a user.
var goNames = regexp.MustCompile(`\w*[A-Z]\w*\.`)

func (c *Config) read(method string, decode Decoder, dtype string) error {
	read, known := readers[method]
	switch {
	case method == "":
		return unsupported("a format that names no quant_method")
	case !known:
		return unsupportedf("the method %q", method)
	}
	if err := read(c, decode, map[string]arith.DType{"float16": arith.F16, "float32": arith.F32}[dtype]); err != nil {
		return err
	}
	if len(c.formats) > maxFormats || len(c.rules) > maxRules {
		return unsupportedf("more than %d formats or %d groups of modules", maxFormats, maxRules)
	}
	return nil
}
