package reply

import (
	"strconv"
	"strings"
)

// This file declares the formats that put their calls in a block.

var miniMaxSyntax = func() callSyntax {
	s := invokeSyntax("minimax_m2", "minimax:tool_call", "")
	s.padding = 1
	return s
}()

// dsmlToken starts the name of every element in DeepSeek's markup language. It is one special token.
const dsmlToken = "｜DSML｜"

// dsmlSyntax takes the name of the block's element, which is all that differs between DeepSeek V3.2 and V4.
func dsmlSyntax(parser, element string) callSyntax {
	s := invokeSyntax(parser, dsmlToken+element, dsmlToken)
	s.markers = append(s.markers, dsmlToken)
	s.tags.typed = true
	s.padding = 2
	s.tightReasoning = true
	return s
}

// invokeSyntax is a block of invoke elements, which hold parameter elements. The names of both start with prefix.
func invokeSyntax(parser, element, prefix string) callSyntax {
	invokeClose := "</" + prefix + "invoke>"
	b := &block{
		open: "<" + element + ">", close: "</" + element + ">", margin: "\n", between: "\n",
		head: []string{"<" + prefix + `invoke name="`}, afterName: []string{"\">\n"}, tail: []string{invokeClose},
	}
	t := &tags{
		keyOpen: "<" + prefix + `parameter name="`, keyClose: `">`, valueClose: "</" + prefix + "parameter>",
		afterValue: "\n", end: invokeClose, opener: b.open, closer: b.close,
	}
	return callSyntax{
		parser: parser, openers: []string{b.open}, markers: []string{b.close}, block: b, tags: t, padsFirstCall: true,
	}
}

const (
	deepSeekOpen      = "<｜tool▁calls▁begin｜>"
	deepSeekClose     = "<｜tool▁calls▁end｜>"
	deepSeekCallOpen  = "<｜tool▁call▁begin｜>"
	deepSeekCallClose = "<｜tool▁call▁end｜>"
	deepSeekSeparator = "<｜tool▁sep｜>"
)

var deepSeekMarkers = []string{deepSeekClose, deepSeekCallOpen, deepSeekCallClose, deepSeekSeparator}

var deepSeekV3Syntax = callSyntax{
	parser: "deepseek_v3", openers: []string{deepSeekOpen}, markers: deepSeekMarkers,
	block: &block{
		open: deepSeekOpen, close: deepSeekClose, between: "\n",
		head:      []string{deepSeekCallOpen, "function", deepSeekSeparator},
		afterName: []string{"\n```json\n"},
		tail:      []string{"\n```", deepSeekCallClose},
	},
}

var deepSeekV31Syntax = callSyntax{
	parser: "deepseek_v31", openers: []string{deepSeekOpen}, markers: deepSeekMarkers, tightReasoning: true,
	block: &block{
		open: deepSeekOpen, close: deepSeekClose,
		head: []string{deepSeekCallOpen}, afterName: []string{deepSeekSeparator}, tail: []string{deepSeekCallClose},
	},
}

const (
	kimiOpen      = "<|tool_calls_section_begin|>"
	kimiClose     = "<|tool_calls_section_end|>"
	kimiCallOpen  = "<|tool_call_begin|>"
	kimiCallClose = "<|tool_call_end|>"
	kimiArguments = "<|tool_call_argument_begin|>"

	idPrefix = "functions."
)

var kimiSyntax = callSyntax{
	parser: "kimi_k2", openers: []string{kimiOpen}, tightReasoning: true,
	markers: []string{kimiClose, kimiCallOpen, kimiCallClose, kimiArguments},
	block: &block{
		open: kimiOpen, close: kimiClose, numbered: true,
		head: []string{kimiCallOpen}, afterName: []string{kimiArguments}, tail: []string{kimiCallClose},
	},
}

// KimiCallID returns the id that Kimi writes for a call. number counts the conversation's earlier calls.
func KimiCallID(name string, number int) string { return idPrefix + name + ":" + strconv.Itoa(number) }

// nameInID returns the tool's name in one of Kimi's ids, which may lack its prefix or its number.
func nameInID(id string) string {
	id = strings.TrimPrefix(id, idPrefix)
	if name, numbered := strings.CutSuffix(strings.TrimRight(id, "0123456789"), ":"); numbered {
		return name
	}
	return id
}
