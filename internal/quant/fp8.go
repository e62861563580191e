package quant

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"slices"
	"strings"

	"lathe/internal/arith"
)

// This file reads the methods with which models' own publishers quantize them.

// The usual FP8 formats.
var (
	fp8PerTensor = fp8Format(Block{})
	fp8PerRow    = fp8Format(Block{Outputs: 1})
	fp8PerBlock  = fp8Format(Block{Outputs: 128, Inputs: 128})
)

// fp8Format widens the scales to F32, whatever the checkpoint has. That is exact, and the scales are few.
func fp8Format(block Block) Format { return Format{Scheme: BlockFP8(block)} }

// DefaultConfig describes the quantized tensors of a checkpoint whose config.json declares none. Such tensors are read
// as the method "fp8" usually stores them.
func DefaultConfig() *Config { return &Config{formats: []Format{fp8PerBlock}} }

// excludedModules has the two names of the list of modules that are not quantized.
type excludedModules struct {
	NotConverted []string `json:"modules_to_not_convert"`
	Ignored      []string `json:"ignored_layers"`
}

// addExcept gives a format to the selected modules that are not excluded.
func (c *Config) addExcept(excluded excludedModules, modules selector, format Format) error {
	listed, err := c.wildcards(slices.Concat(excluded.NotConverted, excluded.Ignored))
	c.add(listed, Format{})
	c.add(modules, format)
	return err
}

// readBlock checks a setting that has a block's outputs and inputs.
func readBlock(setting string, sizes []int) (Block, error) {
	if len(sizes) != 2 || slices.Min(sizes) < 1 || slices.Max(sizes) > maxBlockSize {
		return Block{}, unsupportedf("the %s %v", setting, sizes)
	}
	return Block{Outputs: sizes[0], Inputs: sizes[1]}, nil
}

func readFP8(c *Config, decode Decoder, _ arith.DType) error {
	var s struct {
		excludedModules
		Format           string `json:"fmt"`
		ScaleFormat      string `json:"scale_fmt"`
		ExpertDType      string `json:"expert_dtype"`
		StoreDType       string `json:"store_dtype"` // another name for expert_dtype
		Block            []int  `json:"weight_block_size"`
		ActivationScheme string `json:"activation_scheme"`
	}
	if err := decode(&s); err != nil {
		return err
	}
	experts := cmp.Or(s.StoreDType, s.ExpertDType, "fp8")
	switch {
	case !isOneOf(s.Format, "", "e4m3", "float8_e4m3fn"):
		return unsupportedf("the fmt %q", s.Format)
	case !isOneOf(s.ScaleFormat, "", "float", "ue8m0"):
		return unsupportedf("the scale_fmt %q", s.ScaleFormat)
	case experts != "fp8":
		return unsupportedf("experts in %q", experts)
	case !isOneOf(s.ActivationScheme, "", "dynamic", "static", "none"):
		return unsupportedf("the activation_scheme %q", s.ActivationScheme)
	}
	c.QuantizedTables = true
	if s.Block == nil {
		err := c.addExcept(s.excludedModules, decoderMatrices, fp8PerTensor)
		c.allow(fp8PerRow) // no setting tells the two apart
		return err
	}
	block, err := readBlock("weight_block_size", s.Block)
	return cmp.Or(err, c.addExcept(s.excludedModules, decoderMatrices, fp8Format(block)))
}

func readFBGEMM(c *Config, decode Decoder, _ arith.DType) error {
	var excluded excludedModules
	if err := decode(&excluded); err != nil {
		return err
	}
	return c.addExcept(excluded, decoderMatrices, fp8PerRow)
}

// readMXFP4 reads gpt-oss's method, which quantizes only the routed experts.
func readMXFP4(c *Config, decode Decoder, _ arith.DType) error {
	var excluded excludedModules
	if err := decode(&excluded); err != nil {
		return err
	}
	return c.addExcept(excluded, routedExperts, Format{Scheme: MXFP4, Packing: ExpertBlocks})
}

// isOneOf compares a setting with its known values, in any case.
func isOneOf(value string, known ...string) bool {
	return slices.Contains(known, strings.ToLower(value))
}

// RejectNaN wraps a tensor of codes so that reading a NaN fails. The kernels rely on this, and do not handle NaN codes.
func (e Element) RejectNaN(codes io.ReaderAt) io.ReaderAt {
	if e == E4M3 {
		return finiteE4M3{codes}
	}
	return codes
}

type finiteE4M3 struct{ io.ReaderAt }

func (r finiteE4M3) ReadAt(dst []byte, offset int64) (int, error) {
	n, err := r.ReaderAt.ReadAt(dst, offset)
	if bytes.IndexByte(dst[:n], 0x7f) >= 0 || bytes.IndexByte(dst[:n], 0xff) >= 0 {
		return 0, errors.New("it holds a NaN; download it again")
	}
	return n, err
}
