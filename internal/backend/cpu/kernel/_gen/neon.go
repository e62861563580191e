package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/mmcloughlin/avo/gotypes"
)

// avo does not support arm64, so the NEON kernels are emitted as text.

var neon = isa{name: "NEON", parts: 4}

// writeNEON writes the assembly file, and the Go file that declares its functions.
func writeNEON(name string) error {
	var f armFile
	table := tileTable(neon, f.tile)
	table = append(table, f.codeTable()...)
	f.scaleColumns("multiplyColumnsSIMD", fmul)
	f.scaleColumns("divideColumnsSIMD", fdiv)
	f.vectors()
	f.delta()
	f.bf16()
	f.transposePanel(16)
	f.transposePanel(32)
	f.quantizeInt4()
	f.quantizeInt8()
	f.w4a8(1)
	f.w4a8(4)
	return errors.Join(
		os.WriteFile(name+".s", fmt.Appendf(nil, "%s#include \"textflag.h\"\n%s", header, f.assembly), 0o644),
		writeGo(name+".go", fmt.Appendf(nil, "%spackage kernel\n%s%s", header, f.stubs, table)))
}

type armFile struct{ assembly, stubs []byte }

// gpr is a general register, and vec a vector register.
type (
	gpr int
	vec int
)

func (r gpr) String() string { return fmt.Sprint("R", int(r)) }

// scratch is the register through which constants are loaded. The next register is reserved for the platform, and those
// after lastGPR for Go.
const scratch, lastGPR gpr = 17, 25

// An arm is a function that is being emitted. Vector registers are allocated from V0 upwards, and to constants from V31
// downwards.
type arm struct {
	signature   *gotypes.Signature
	setup, body []byte
	gprs        gpr
	vecs, peak  vec
	constants   map[uint32]vec
}

func (f *armFile) function(name, signature string, body func(a *arm)) {
	parsed, err := gotypes.ParseSignature(signature)
	if err != nil {
		panic(err)
	}
	a := arm{signature: parsed, constants: map[uint32]vec{}}
	body(&a)
	if a.gprs > lastGPR+1 || int(a.peak)+len(a.constants) > 32 {
		panic(name + " needs too many registers")
	}
	f.stubs = fmt.Appendf(f.stubs, "\n//go:noescape\nfunc %s%s\n", name, strings.TrimPrefix(signature, "func"))
	f.assembly = fmt.Appendf(f.assembly, "\nTEXT ·%s(SB), NOSPLIT, $0-%d\n%s%s\tRET\n", name, parsed.Bytes(),
		a.setup, a.body)
}

func (a *arm) line(format string, args ...any) {
	a.body = fmt.Appendf(a.body, "\t"+format+"\n", args...)
}

func (a *arm) label(name string) { a.body = fmt.Appendf(a.body, "\n%s:\n", name) }

// countDown subtracts n from a counter, and branches to the label while the counter is positive.
func (a *arm) countDown(counter gpr, n int, label string) {
	a.line("SUBS $%d, %v", n, counter)
	a.line("BGT %s", label)
}

func (a *arm) advance(r gpr, bytes int) { a.line("ADD $%d, %v", bytes, r) }

func (a *arm) gpr() gpr {
	if a.gprs == scratch {
		a.gprs += 2
	}
	a.gprs++
	return a.gprs - 1
}

func (a *arm) vec() vec {
	a.vecs++
	a.peak = max(a.peak, a.vecs)
	return a.vecs - 1
}

// A quad is four vector registers, which hold 16 floats.
type quad [4]vec

func (a *arm) quad() quad { return quad{a.vec(), a.vec(), a.vec(), a.vec()} }

func (a *arm) clear(q quad) quad {
	for _, v := range q {
		a.do(eor, v, v, v)
	}
	return q
}

// scope calls body, and then frees the vector registers that body allocated.
func (a *arm) scope(body func()) {
	before := a.vecs
	body()
	a.vecs = before
}

// splatBits returns a register that has these bits in each lane throughout the function.
func (a *arm) splatBits(bits uint32) vec {
	if _, ok := a.constants[bits]; !ok {
		a.constants[bits] = vec(31 - len(a.constants))
		a.setup = fmt.Appendf(a.setup, "\tMOVD $%#x, %v\n\tVDUP %[2]v, V%d.S4\n", bits, scratch, a.constants[bits])
	}
	return a.constants[bits]
}

func (a *arm) splat(v float32) vec { return a.splatBits(math.Float32bits(v)) }

func address(c gotypes.Component) string {
	basic, err := c.Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr.Asm()
}

func (a *arm) param(name string) gotypes.Component { return a.signature.Params().Lookup(name) }

func (a *arm) fetch(c gotypes.Component, into gpr) gpr {
	a.line("MOVD %s, %v", address(c), into)
	return into
}

// argument loads an argument into a new register, and peek loads it into scratch.
func (a *arm) argument(name string) gpr { return a.fetch(a.param(name), a.gpr()) }
func (a *arm) peek(name string) gpr     { return a.fetch(a.param(name), scratch) }

func (a *arm) broadcast(name string) vec {
	v := a.vec()
	a.line("FMOVS %s, F%d", address(a.param(name)), v)
	a.do(dup, v, v)
	return v
}

func (a *arm) load(v vec, base gpr, offset int) vec {
	a.line("FMOVQ %d(%v), F%d", offset, base, v)
	return v
}

func (a *arm) store(v vec, base gpr, offset int) { a.line("FMOVQ F%d, %d(%v)", v, offset, base) }

// loadOne loads a word into the first lane. loadEach loads a word into every lane, and advances base past it.
func (a *arm) loadOne(v vec, base gpr, offset int) { a.line("FMOVS %d(%v), F%d", offset, base, v) }

func (a *arm) loadEach(v vec, base gpr) vec {
	a.line("VLD1R.P 4(%v), [V%d.S4]", base, v)
	return v
}

func (a *arm) loadPair(first, second vec, base gpr, offset int) {
	a.line("FLDPQ %d(%v), (F%d, F%d)", offset, base, first, second)
}

func (a *arm) loadQuad(q quad, base gpr, offset int) quad {
	a.loadPair(q[0], q[1], base, offset)
	a.loadPair(q[2], q[3], base, offset+32)
	return q
}

func (a *arm) storeQuad(q quad, base gpr, offset int) {
	for i := 0; i < len(q); i += 2 {
		a.line("FSTPQ (F%d, F%d), %d(%v)", q[i], q[i+1], offset+16*i, base)
	}
}

// prefetch prefetches the given number of bytes, starting at base + ahead.
func (a *arm) prefetch(base, ahead gpr, bytes int) {
	a.line("ADD %v, %v, %v", ahead, base, scratch)
	for at := 0; at < bytes; at += 64 {
		a.line("PRFM %d(%v), PLDL1KEEP", at, scratch)
	}
}
