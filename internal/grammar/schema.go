package grammar

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// A Schema is a parsed JSON schema, or the schema of one of its properties. It is safe for concurrent use.
type Schema struct {
	doc     *document
	clauses conjunction
}

// A document is one parsed JSON schema, with caches of all that has been derived from it.
type document struct {
	effort
	mu        sync.Mutex // held by the methods of Schema
	loose     bool       // see Reader.Parse
	delimiter string     // see Reader.Delimiter
	depth     depth
	root      *value
	named     map[string]*value // subschemas, by $id or $anchor

	clauses    map[*value]*clause // by the subschema that each was read from
	allClauses []*clause          // in the order of creation, derived ones included

	// These caches are indexed by conjunction.key.
	shapesOf           map[string][]*shape
	unresolvedShapesOf map[string][]*shape
	unsatisfiables     map[string]bool
	exprs              map[string]Expr

	// These caches let subschemas share their DFAs and lexemes.
	patterns         map[string]*dfa
	compiledPatterns map[patternKey]compiledPattern
	numbers          map[string]Expr
	strings          map[stringSet]Expr
	restricted       map[restriction]stringSet
	bareStrings      map[bareStringKey]Expr
	textsBefore      map[string]*dfa

	// These derived clauses are shared, so that equal conjunctions have equal keys.
	anything      *clause // allows every value
	typeClauses   map[types]*clause
	memberClauses map[memberRule]*clause

	strictnessMatters bool     // the strict and the lenient reading of some clause differ
	varietyChecks     []func() // see requireVariety
}

// ParseSchema reads a JSON schema. If a keyword cannot be enforced, the error names it and its JSON pointer.
func ParseSchema(json []byte) (*Schema, error) { return (*Reader)(nil).Parse(json, false) }

// A Reader parses several schemas, such as those of a request's tools, under one limit on their total work and thus
// on their memory. With a nil Reader, each schema has only its own limit.
type Reader struct {
	// Delimiter, if set, makes Schema.JSON write Gemma's notation, with this text around strings. See delimited.go.
	Delimiter string

	spent atomic.Int64
}

// Parse is like ParseSchema. If loose is set, it drops the keywords that cannot be enforced and the keywords that
// readLogic handles, and reads oneOf as anyOf.
func (r *Reader) Parse(source []byte, loose bool) (*Schema, error) {
	s, err := attempt(func() *Schema { return newSchema(parseJSON("a schema", source), loose, effort{shared: r}) })
	if err != nil {
		return nil, fmt.Errorf("JSON schema: %w", err)
	}
	return s, nil
}

func newDocument(root *value, loose bool, spent effort) *document {
	d := &document{
		effort:             spent,
		loose:              loose,
		root:               root,
		named:              map[string]*value{},
		clauses:            map[*value]*clause{},
		shapesOf:           map[string][]*shape{},
		unresolvedShapesOf: map[string][]*shape{},
		unsatisfiables:     map[string]bool{},
		exprs:              map[string]Expr{},
		patterns:           map[string]*dfa{},
		compiledPatterns:   map[patternKey]compiledPattern{},
		numbers:            map[string]Expr{},
		strings:            map[stringSet]Expr{},
		restricted:         map[restriction]stringSet{},
		bareStrings:        map[bareStringKey]Expr{},
		textsBefore:        map[string]*dfa{},
		typeClauses:        map[types]*clause{},
		memberClauses:      map[memberRule]*clause{},
	}
	if spent.shared != nil {
		d.delimiter = spent.shared.Delimiter
	}
	return d
}

// newSchema reads every subschema that root leads to, and refuses what cannot be enforced.
func newSchema(root *value, loose bool, spent effort) *Schema {
	d := newDocument(root, loose, spent)
	if root.typ&(typeObject|typeBoolean) == 0 {
		refuse("a schema must be an object or a boolean")
	}
	d.indexNames(root)
	d.anything = d.ofTypes(typeAny)
	s := &Schema{d, conjunction{d.clause(root)}}
	for i := 0; i < len(d.allClauses); i++ { //nolint:intrange // the loop appends to the slice
		d.read(d.allClauses[i])
	}
	for _, c := range d.allClauses {
		d.separateBranches(c)
	}
	d.json(s.clauses) // builds the Expr now, so that a schema that is too large is refused here
	d.checkVariety()
	return s
}

// enforce runs the work that one keyword needs, and names the keyword in a refusal.
// A loose document drops the keyword instead, unless the document's effort is used up.
func (d *document) enforce(keyword *value, work func()) {
	_, err := attempt(func() bool {
		work()
		return true
	})
	if err != nil && (!d.loose || d.exhausted()) {
		refuse("%q at %s: %w", keyword.name, keyword.pointer(), err)
	}
}

// locked runs the body of one of Schema's methods under the document's lock. A refusal becomes part of the result.
func (s *Schema) locked(build func() Expr) Expr {
	s.doc.mu.Lock()
	defer s.doc.mu.Unlock()
	// The effort limit applies to each use separately, however often a cached schema is used.
	s.doc.steps = 0
	return orRefused(func() Expr {
		e := build()
		s.doc.checkVariety()
		return e
	})
}

// JSON returns the JSON texts that conform to the schema.
func (s *Schema) JSON() Expr {
	return s.locked(func() Expr { return s.doc.json(s.clauses) })
}
