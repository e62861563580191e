package conformance

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/parallel"
)

// operations returns the names of the types that implement graph.Op.
func operations() (names []string) {
	paths, err := filepath.Glob("../../graph/*.go")
	must(err)
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		must(err)
		for _, declaration := range file.Decls {
			if f, ok := declaration.(*ast.FuncDecl); ok && f.Name.Name == "Operands" &&
				!strings.HasSuffix(path, "_test.go") {
				names = append(names, f.Recv.List[0].Type.(*ast.StarExpr).X.(*ast.Ident).Name)
			}
		}
	}
	return names
}

func TestTheProgramsUseEveryOperation(t *testing.T) {
	programs := []*graph.Program{TowerCase{Heads: 1, Dim: 8, MLP: 4, DType: arith.BF16}.Program()}
	for family := range Families {
		p := Shape{Vocab: 24, Hidden: 9, MLP: 12, Heads: 4, KVHeads: 2, Dim: 6, Rotary: 2, DType: arith.BF16,
			Family: family, KeyDim: 4, ValueDim: 3, Experts: 5, SelectedTokens: 24, PoolSize: 2}.WithDrafter(true)
		rank, err := parallel.Rank(p, parallel.Layout{Ranks: 2}, 0)
		must(err)
		programs = append(programs, p, rank)
	}
	for _, c := range BlockCases() {
		programs = append(programs, c.withDrafters())
	}
	forced := Shape{Vocab: 24, Hidden: 9, MLP: 12, Heads: 1, KVHeads: 1, Dim: 6, Rotary: 2, Family: Gated, KeyDim: 4,
		ValueDim: 3, Experts: 5}.Program()
	must(RecordChoices(forced, 1).Force())
	programs = append(programs, forced)
	used := map[string]bool{}
	for _, p := range programs {
		for _, op := range p.AllOps() {
			used[reflect.TypeOf(op).Elem().Name()] = true
		}
	}
	names := operations()
	for _, name := range names {
		if !used[name] {
			t.Errorf("no program has a graph.%s", name)
		}
	}
	if len(names) < len(used) {
		t.Errorf("found %d operations in the source, and %d in use", len(names), len(used))
	}
}
