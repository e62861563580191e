// Package grammar implements structured output. It compiles a JSON schema, a regular expression, an EBNF grammar or
// a structural tag, and computes the token bitmask for each step of a reply. It does the job of xgrammar or llguidance.
//
// What always holds: DFAs and bytecode have no dead ends. Any text that a Matcher has reached can be completed, so a
// bitmask is empty only at the end of the language or after an error.
//
// # From a source to an Expr
//
// Every source becomes an Expr (expr.go): a context-free grammar whose terminals are literal text and lexemes.
//
//   - A regular expression is parsed (regex.go, scanner.go, charclass.go), compiled to an NFA (nfa.go, lookaround.go)
//     and determinized to a DFA over bytes (dfa.go, minimize.go). A lexeme (lexeme.go) is such a DFA, together with
//     an optional count of characters.
//   - An EBNF grammar is parsed (ebnf.go, lark.go), and its regular parts are folded into lexemes (fold.go).
//   - A structural tag (structural_tag.go) combines the other sources with free text (markers.go).
//   - A JSON schema (schema.go, value.go) is read into one clause for each subschema (clause.go, keywords.go, ref.go,
//     formats.go, anchor.go, simplify.go). The clauses are multiplied out into alternatives, called shapes (shape.go).
//     Negations and conditions split the shapes further (logic.go, negate.go, disjoint.go, validate.go). Each shape is
//     then written as JSON (json.go, string.go, quoted.go, number.go, array.go, object.go, arrange.go), or as the bare
//     arguments of a tool call (bare.go, delimited.go). Where exactness would cost too much, the Expr matches a subset
//     of the valid values, and never an invalid value.
//
// # From an Expr to a token bitmask
//
// Vocabulary.Compile (compile.go) assembles an Expr into the bytecode of a pushdown automaton (bytecode.go), and
// removes its dead ends (prune.go). The parser (parser.go) runs the bytecode byte by byte. It follows every parse at
// once on a graph-structured stack, so a grammar may be ambiguous or left recursive. A Matcher (matcher.go) is the
// parser's immutable state after some tokens. It advances by a token, and finds the bytes for jump-forward decoding.
//
// Matcher.FillBitmask (mask.go) walks the vocabulary's tries (vocabulary.go). Most allowed tokens stay inside the
// current lexeme. These are context-independent, so the Vocabulary caches them for all grammars (lexeme_mask.go).
// Only the few tokens that cross into whatever follows the lexeme go through the parser.
//
// No context-free grammar can express uniqueItems. Trackers that run beside the parser enforce it (distinct.go,
// tracker.go), once examples have shown that the array cannot run out of values (variety.go).
//
// Every stage counts its work against a limit (limits.go). Inside the package, bad input unwinds as a refusal panic,
// which the exported functions return as an error.
package grammar
