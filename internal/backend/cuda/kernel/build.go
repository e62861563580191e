// Package kernel holds the CUDA C source, with one .cu file for each kernel, and compiles it to cubins. The types that
// kernels share with Go are declared once, in Go. The kernels' plain twin is the reference back end.
package kernel

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/natefinch/atomic"

	"lathe/internal/backend/cuda/driver"
)

//go:embed src
var embedded embed.FS

// SourceVariable names a folder whose .cu and .cuh files replace the embedded ones of those names.
const SourceVariable = "LATHE_CUDA_KERNELS"

// CacheVariable names the folder for compiled kernels. The default is lathe in the user's cache folder.
const CacheVariable = "LATHE_CACHE_DIR"

// cacheVersion is the format of a cached file: a cubin, then its SHA-256.
const cacheVersion = 1

// Spec is one instance of a kernel: the file Name.cu, with macros such as "DIM=64 OUT=bf16".
type Spec struct {
	Name, Macros string
	// Generated is source that is appended to the file.
	Generated string
}

// Builder compiles for one kind of card. Any number of goroutines may use it.
type Builder struct {
	// Flags are added to the compiler's options.
	Flags []string
	// Strict makes it an error if a kernel spills registers, or if the compiler serializes its wgmma instructions.
	Strict bool
	// CacheDir keeps cubins between runs, unless it is empty.
	CacheDir string

	compiler   *driver.Compiler
	capability int
	files      map[string]string
	replaced   string // the value of SourceVariable
}

// NewBuilder reads the source.
func NewBuilder(compiler *driver.Compiler, capability int) (*Builder, error) {
	if !compiler.Supports(capability) {
		return nil, fmt.Errorf("NVRTC %s (%s) cannot compile for this card, sm_%d; "+
			"install a later one, and name its folder in %s",
			driver.VersionName(compiler.Version), compiler.Path, capability, driver.LibrariesVariable)
	}
	b := &Builder{compiler: compiler, capability: capability, replaced: os.Getenv(SourceVariable),
		files: map[string]string{"host.cuh": hostHeader(), "wgmma.cuh": wgmmaHeader()}}
	if dir := os.Getenv(CacheVariable); dir != "" {
		b.CacheDir = filepath.Join(dir, "kernels")
	} else if dir, err := os.UserCacheDir(); err == nil {
		b.CacheDir = filepath.Join(dir, "lathe", "kernels")
	}
	source, _ := fs.Sub(embedded, "src")
	err := b.read(source)
	if b.replaced != "" && err == nil {
		err = b.read(os.DirFS(b.replaced))
		if err != nil {
			err = fmt.Errorf("%s is %q: %w; name a folder of kernels, or unset it", SourceVariable, b.replaced, err)
		}
	}
	return b, err
}

func (b *Builder) read(dir fs.FS) error {
	names, _ := fs.Glob(dir, "*.cu*")
	if len(names) == 0 {
		return fmt.Errorf("no .cu or .cuh file: %w", fs.ErrNotExist)
	}
	for _, name := range names {
		text, err := fs.ReadFile(dir, name)
		if err != nil {
			return err
		}
		b.files[name] = strings.TrimPrefix(string(text), "\ufeff")
	}
	return nil
}

// Identity changes with whatever could change the kernels' code.
func (b *Builder) Identity() string {
	parts := []any{b.compiler.Version, b.capability, b.files}
	if b.capability == TritonCapability {
		parts = append(parts, TritonKernels())
	}
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, parts...)))
}

// Names lists the kernels that are written in CUDA C.
func (b *Builder) Names() (names []string) {
	for _, file := range slices.Sorted(maps.Keys(b.files)) {
		if name, ok := strings.CutSuffix(file, ".cu"); ok {
			names = append(names, name)
		}
	}
	return names
}

// Build returns a kernel's cubin. It uses the cached file if that exists and is intact. For a Triton kernel it
// returns PTX.
func (b *Builder) Build(spec Spec) ([]byte, error) {
	if generated, ok := FindTriton(spec); ok {
		return generated.Image()
	}
	source := driver.File{Name: spec.Name + ".cu", Text: b.files[spec.Name+".cu"] + spec.Generated}
	headers := b.addHeaders(nil, source.Text)
	architecture := fmt.Sprint("sm_", b.capability)
	if slices.ContainsFunc(headers, func(h driver.File) bool { return h.Name == "sm90.cuh" }) {
		architecture += "a" // this target has the instructions that later cards lack
	}
	options := append([]string{"--gpu-architecture=" + architecture, "--std=c++17", "--fmad=false",
		"--generate-line-info"}, b.Flags...)
	if b.Strict { // NVRTC's own cache would skip the assembler, and so its remarks
		options = append(options, "--no-cache", "--ptxas-options=-warn-spills", "--ptxas-options=-Werror")
	}
	for macro := range strings.FieldsSeq(spec.Macros) {
		options = append(options, "-D"+macro)
	}

	key := sha256.Sum256(fmt.Appendf(nil, "%d %q %q %q %q", b.compiler.Version, b.compiler.Path, options,
		source, headers))
	path := filepath.Join(b.CacheDir, fmt.Sprintf("%s-%x.v%d", spec.Name, key[:16], cacheVersion))
	if data, err := os.ReadFile(path); b.CacheDir != "" && err == nil && len(data) > sha256.Size {
		if cubin := data[:len(data)-sha256.Size]; bytes.Equal(data, sealed(cubin)) {
			return cubin, nil
		}
	}

	cubin, log, err := b.compiler.Compile(source, headers, options)
	if err == nil && b.Strict && slowWGMMA.MatchString(log) {
		err = errors.New("the machine code would be slow")
	}
	if err != nil {
		remedy := "reinstall NVRTC, or report this message"
		if b.replaced != "" {
			remedy = "correct the kernel, or unset " + SourceVariable
		}
		return nil, fmt.Errorf("NVRTC %s could not compile %s (%s) for sm_%d: %w; %s\n%s%s",
			driver.VersionName(b.compiler.Version), source.Name, spec.Macros, b.capability, err, remedy, log,
			spec.Generated)
	}
	if b.CacheDir != "" && os.MkdirAll(b.CacheDir, 0o700) == nil {
		_ = atomic.WriteFile(path, bytes.NewReader(sealed(cubin))) // if this fails, the next start is only slower
	}
	return cubin, nil
}

// slowWGMMA matches the assembler's remarks that it has serialized wgmma instructions, added a wait or a fence between
// them, or ignored setmaxnreg.
var slowWGMMA = regexp.MustCompile(`\(C75\d\d\)|Potential Performance Loss`)

var includeLine = regexp.MustCompile(`#\s*include\s*["<]([^">]+)`)

// addHeaders appends the headers that a text includes, directly or not. A change to any other header then leaves the
// cached cubin valid.
func (b *Builder) addHeaders(headers []driver.File, text string) []driver.File {
	for _, match := range includeLine.FindAllStringSubmatch(text, -1) {
		header := driver.File{Name: match[1], Text: b.files[match[1]]}
		if _, ours := b.files[header.Name]; ours && !slices.Contains(headers, header) {
			headers = b.addHeaders(append(headers, header), header.Text)
		}
	}
	return headers
}

// sealed appends a cubin's checksum.
func sealed(cubin []byte) []byte {
	sum := sha256.Sum256(cubin)
	return slices.Concat(cubin, sum[:])
}
