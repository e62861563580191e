// Package checkpoint reads a model folder as transformers writes it: the config, the generation
// defaults, the chat template, the tokenizer's files, the image processor's settings and the
// safetensors weights. It knows file formats and no mathematics.
//
// Whatever it returns has been checked against its format, and every error names the file
// concerned and what to do about it. It never writes to a folder, and never maps a file into memory.
package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// The files that decide what else a checkpoint must hold.
const (
	ConfigFile    = "config.json"
	TokenizerFile = "tokenizer.json"
	TiktokenFile  = "tiktoken.model" // takes the place of TokenizerFile in Kimi's checkpoints
	WeightsFile   = "model.safetensors"
	IndexFile     = "model.safetensors.index.json"
)

const (
	generationFile      = "generation_config.json"
	tokenizerConfigFile = "tokenizer_config.json"
	specialTokensFile   = "special_tokens_map.json"
	addedTokensFile     = "added_tokens.json"
	templateFile        = "chat_template.jinja"
	legacyTemplateFile  = "chat_template.json"
	processorFile       = "processor_config.json"
	imageProcessorFile  = "preprocessor_config.json"
)

// TextFiles lists every file that this package reads, apart from the weights, their index, and the rare files
// that describe a quantization.
func TextFiles() []string {
	return []string{
		ConfigFile, generationFile, TokenizerFile, tokenizerConfigFile, specialTokensFile, addedTokensFile,
		templateFile, legacyTemplateFile, processorFile, imageProcessorFile, TiktokenFile,
	}
}

// Checkpoint is a model folder whose small files have been read.
type Checkpoint struct {
	Dir string
	// Config is config.json as a valid JSON object in UTF-8. Infinities and NaNs appear as
	// transformers 5 spells them, {"__float__": "Infinity"}, whichever version wrote the file.
	// Its quantization_config may come from a file beside it, such as hf_quant_config.json.
	Config []byte
	// Generation comes from generation_config.json, else from config.json.
	Generation Generation
	// ChatTemplate is the default Jinja template, or "" if there is none.
	ChatTemplate string
	// SpecialTokens holds the template variables bos_token, eos_token and the like.
	SpecialTokens map[string]string
	TokenFiles    TokenFiles
}

// Open reads the checkpoint in dir. Only config.json has to exist, because random weights can be
// served from a config alone; an optional file that exists has to be valid.
func Open(dir string) (*Checkpoint, error) {
	switch info, err := os.Stat(dir); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, missingError(fmt.Sprintf("the folder %s does not exist: check the path", dir))
	case err != nil:
		return nil, fmt.Errorf("%w: check the path and its permissions", err)
	case !info.IsDir():
		return nil, fmt.Errorf("%s is a file: name a folder that holds %s and safetensors weights", dir, ConfigFile)
	}

	c := &Checkpoint{Dir: dir}
	var err error
	c.Config, err = readJSON(c.path(ConfigFile), &struct{}{})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, c.noConfig()
	}
	if err != nil {
		return nil, err
	}
	if err := c.adoptQuantizationFile(); err != nil {
		return nil, err
	}
	c.Generation, err = c.readGeneration()
	if err != nil {
		return nil, err
	}
	if err := c.readTokenizerSettings(); err != nil {
		return nil, err
	}
	return c, nil
}

// OpenTokenizer reads a folder that need hold only a tokenizer's files. Config and Generation stay empty.
func OpenTokenizer(dir string) (*Checkpoint, error) {
	c := &Checkpoint{Dir: dir}
	if err := c.readTokenizerSettings(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Checkpoint) readTokenizerSettings() error {
	var settings tokenizerSettings
	config, err := readJSON(c.path(tokenizerConfigFile), &settings)
	if unlessMissing(err) != nil {
		return err
	}
	c.ChatTemplate, err = c.readChatTemplate(settings)
	if err != nil {
		return err
	}
	c.TokenFiles, err = c.readTokenFiles(config, settings)
	if err != nil {
		return err
	}
	c.SpecialTokens, err = c.readSpecialTokens(settings)
	return err
}

// Tokenizer returns tokenizer.json as a valid JSON object in UTF-8. If there is no such file, the
// error matches fs.ErrNotExist.
func (c *Checkpoint) Tokenizer() ([]byte, error) {
	text, err := readJSON(c.path(TokenizerFile), nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, missingError(fmt.Sprintf("%s has no %s: copy it from the model's repository, or "+
			"write it with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)", c.Dir,
			TokenizerFile))
	}
	return text, err
}

// HasTokenizer reports whether the folder has a file for Tokenizer or Tiktoken to read.
func (c *Checkpoint) HasTokenizer() bool {
	_, noJSON := os.Lstat(c.path(TokenizerFile))
	_, noRanks := os.Lstat(c.path(TiktokenFile))
	return noJSON == nil || noRanks == nil
}

// Tiktoken returns the contents of tiktoken.model. If there is no such file, the error matches fs.ErrNotExist.
func (c *Checkpoint) Tiktoken() ([]byte, error) { return readText(c.path(TiktokenFile)) }

func (c *Checkpoint) path(name string) string {
	return filepath.Join(c.Dir, filepath.FromSlash(name))
}
