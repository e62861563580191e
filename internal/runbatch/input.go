package runbatch

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
)

// An input is an indexed batch file. Its requests are numbered from 0, and are the lines that are not blank.
type input struct {
	source *source
	count  int64
	// digest identifies the requests. Blank lines, line ends and the encoding do not change it.
	digest   string
	entries  table[inputEntry]
	byPrefix *sorter
}

// An inputEntry says where a request is.
type inputEntry struct {
	Offset, Size, Line int64
	Hash               uint64
	TooLong            bool
	// FirstUse, if not zero, is an earlier line with the same custom_id.
	FirstUse int64
}

// longLineStart is how much of a line that is too long is searched for its custom_id.
const longLineStart = 64 << 10

const idKeyBytes = 16

// index reads the whole input once.
func (in *input) index(ctx context.Context, scratch *scratchFiles, log *slog.Logger) (err error) {
	if err := in.source.stage(ctx, scratch); err != nil {
		return err
	}
	if in.entries, err = newTable[inputEntry](scratch); err != nil {
		return err
	}
	if in.byPrefix, err = newSorter(scratch, prefixKeyBytes); err != nil {
		return err
	}
	byID, err := newSorter(scratch, idKeyBytes)
	if err != nil {
		return err
	}

	digest := sha256.New()
	var invalid, firstInvalid int64
	lastLogged := time.Now()
	err = eachLine(ctx, in.source.file, maxLineBytes, func(l line) error {
		if l.tooLong {
			l.text = l.text[:min(len(l.text), longLineStart)]
		}
		digest.Write(l.text)
		digest.Write([]byte{'\n'})
		r := parseRequest(l.text, l.tooLong)
		if r.problem != nil {
			if invalid == 0 {
				firstInvalid = l.number
			}
			invalid++
		}
		if time.Since(lastLogged) >= progressInterval {
			log.Info("reading the input", "requests", in.count)
			lastLogged = time.Now()
		}
		return in.add(l, r, byID)
	})
	if err != nil {
		return err
	}
	in.digest = hex.EncodeToString(digest.Sum(nil)[:digestBytes])

	if in.count == 0 {
		log.Warn("the input has no requests")
	} else if invalid > 0 {
		log.Warn("some lines of the input are not valid requests, and get an error in the output",
			"lines", invalid, "first_line", firstInvalid)
	}
	return in.markDuplicates(byID)
}

func (in *input) add(l line, r request, byID *sorter) error {
	n := in.count
	in.count++
	if r.customID != nil {
		id := sha256.Sum256([]byte(gjson.ParseBytes(r.customID).Str))
		if err := byID.add(id[:idKeyBytes], n); err != nil {
			return err
		}
	}
	if r.problem != nil {
		r.body = nil // such a request sorts first, so its error is soon in the output
	}
	if err := in.byPrefix.add(r.prefixKey(), n); err != nil {
		return err
	}
	return in.entries.set(n, inputEntry{Offset: l.offset, Size: int64(len(l.text)), Line: l.number,
		Hash: xxhash.Sum64(l.text), TooLong: l.tooLong})
}

func (in *input) markDuplicates(byID *sorter) error {
	var previous []byte
	var first int64
	return byID.each(func(id []byte, n int64) error {
		if !bytes.Equal(id, previous) {
			previous = append(previous[:0], id...)
			first = n
			return nil
		}
		original, err := in.entries.get(first)
		if err != nil {
			return err
		}
		entry, err := in.entries.get(n)
		if err != nil {
			return err
		}
		entry.FirstUse = original.Line
		return in.entries.set(n, entry)
	})
}

// read returns a request, and the number of its line.
func (in *input) read(n int64) (request, int64, error) {
	entry, err := in.entries.get(n)
	if err != nil {
		return request{}, 0, err
	}
	text := make([]byte, entry.Size)
	if _, err := in.source.file.ReadAt(text, entry.Offset); err != nil && !errors.Is(err, io.EOF) {
		return request{}, 0, err
	}
	if xxhash.Sum64(text) != entry.Hash {
		return request{}, 0, fmt.Errorf("line %d of the input has changed during the run, and must be restored",
			entry.Line)
	}
	r := parseRequest(text, entry.TooLong)
	if entry.FirstUse != 0 {
		// The error has no custom_id, because a reader who looks results up by it would take the error for the reply.
		r = request{problem: apierror.Invalid("custom_id", "%s is already used on line %d",
			apierror.Quote(gjson.ParseBytes(r.customID).Str), entry.FirstUse)}
	}
	return r, entry.Line, nil
}
