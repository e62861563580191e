package runbatch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/natefinch/atomic"
)

// syncInterval is the least time between two syncs of the output. A line that a power failure loses is computed again.
const syncInterval = time.Second

// scannedLineBytes is how much of a line of output is read into memory.
const scannedLineBytes = 1 << 20

// An output is the locked file of results. Its methods are used in this order: scan, resume, add, putInOrder.
type output struct {
	path   string
	file   *os.File
	unlock func()
	// unused says that the file was created by this run, which has not begun to answer requests.
	unused bool

	requests int64
	// owner is what the ids of all lines share. Its fingerprint is empty until a line or the server has given one.
	owner resultID
	spans table[span] // by request

	mu sync.Mutex
	// end is where the next line goes. After scan, it is the end of the last whole line's text.
	end    int64
	counts tally
	writer *bufio.Writer // is empty between two lines
	synced time.Time
	broken error // the first failed write, after which nothing more is written
}

// A span is where a request's line is, without its newline. It is zero if the request has no line yet.
type span struct{ Offset, Size int64 }

type tally struct{ lines, failed int64 }

func openOutput(name string) (*output, error) {
	// The file is created before it is locked, since only then can a symbolic link be followed to the one true name.
	_, err := os.Stat(name)
	o := &output{unused: errors.Is(err, fs.ErrNotExist), writer: bufio.NewWriterSize(nil, 256<<10)}
	created, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, fmt.Errorf("--output-file: %w", err)
	}
	created.Close()
	if o.path, err = filepath.EvalSymlinks(name); err != nil {
		return nil, fmt.Errorf("--output-file: %w", err)
	}
	if o.unlock, err = lockOutput(o.path); err != nil {
		return nil, err
	}
	// It is opened again under the lock, because another run may have replaced it meanwhile.
	if o.file, err = os.OpenFile(o.path, os.O_RDWR|os.O_CREATE, 0o666); err != nil {
		o.unlock()
		return nil, fmt.Errorf("--output-file: %w", err)
	}
	return o, nil
}

// scan finds the results that earlier runs left, and refuses a file with anything else in it. It changes nothing.
func (o *output) scan(ctx context.Context, inputDigest string, requests int64, scratch *scratchFiles) (err error) {
	o.owner.input = inputDigest
	o.requests = requests
	if o.spans, err = newTable[span](scratch); err != nil {
		return err
	}
	var tornLine int64
	err = eachLine(ctx, o.file, scannedLineBytes, func(l line) error {
		if tornLine != 0 {
			return fmt.Errorf("line %d of %s is damaged; delete that line, and its request will run again",
				tornLine, o.path)
		}
		object, err := o.scanObject(l)
		if err != nil {
			return err
		}
		id, hasID := parseID(l.text)
		switch {
		case !hasID && (l.ended || !o.startsOwnLine(l.text)):
			return o.refuse("line %d was not written by run-batch", l.number)
		case hasID && (id.input != o.owner.input || id.request >= requests):
			return o.refuse("it holds the results of another input")
		case hasID && o.owner.fingerprint != "" && id.fingerprint != o.owner.fingerprint:
			return o.refuse("it mixes the results of two fingerprints")
		case !hasID || !object.whole():
			tornLine = l.number
			return nil
		}
		if done, err := o.has(id.request); err != nil {
			return err
		} else if done {
			return o.refuse("line %d repeats an earlier line's request", l.number)
		}
		o.owner.fingerprint = id.fingerprint
		o.end = l.offset + object.size
		return o.record(id.request, span{Offset: l.offset, Size: object.size}, hasFailed(l.text))
	})
	if err == nil && o.counts.lines == 0 && tornLine == 0 {
		return o.checkBlank()
	}
	return err
}

func (o *output) scanObject(l line) (object objectScanner, err error) {
	if l.tooLong {
		_, err = io.Copy(&object, io.NewSectionReader(o.file, l.offset, l.size))
	} else {
		_, err = object.Write(l.text)
	}
	return object, err
}

// checkBlank refuses a file without lines that has more than a few bytes, such as a disk image that is all zeros.
func (o *output) checkBlank() error {
	const mostBlankBytes = 1 << 20
	info, err := o.file.Stat()
	if err == nil && info.Size() > mostBlankBytes {
		return o.refuse("it was not written by run-batch")
	}
	return err
}

// startsOwnLine reports whether text could be one of this input's lines, torn within its id.
func (o *output) startsOwnLine(text []byte) bool {
	start := linePrefix + o.owner.input
	return strings.HasPrefix(start, string(text)) || bytes.HasPrefix(text, []byte(start))
}

func (o *output) refuse(reason string, args ...any) error {
	return fmt.Errorf("cannot resume from %s, because %s; remove that file, or choose another --output-file",
		o.path, fmt.Sprintf(reason, args...))
}

// resume checks that the earlier results have this fingerprint, and cuts off a torn last line.
func (o *output) resume(fingerprint string) error {
	digest := fingerprintDigest(fingerprint)
	if o.owner.fingerprint != "" && o.owner.fingerprint != digest {
		return o.refuse("its results have another system_fingerprint than %s, so the model, "+
			"its settings, the device or Lathe's arithmetic has changed", fingerprint)
	}
	o.owner.fingerprint = digest
	o.unused = false
	if o.end > 0 {
		if _, err := o.file.WriteAt([]byte{'\n'}, o.end); err != nil {
			return err
		}
		o.end++
	}
	return o.file.Truncate(o.end)
}

// has reports whether a request has its line.
func (o *output) has(request int64) (bool, error) {
	s, err := o.spans.get(request)
	return s.Size > 0, err
}

func (o *output) record(request int64, s span, failed bool) error {
	o.counts.lines++
	if failed {
		o.counts.failed++
	}
	return o.spans.set(request, s)
}

func (o *output) tally() tally {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.counts
}

// add appends a request's line. It is safe for concurrent use.
func (o *output) add(request int64, r result) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.broken == nil {
		o.broken = o.write(request, r)
	}
	return o.broken
}

func (o *output) write(request int64, r result) error {
	id := o.owner
	id.request = request
	start := o.end
	o.writer.Reset(io.NewOffsetWriter(o.file, start))
	size, err := o.writer.ReadFrom(r.encode(id))
	if err == nil {
		err = o.writer.Flush()
	}
	if err != nil {
		_ = o.file.Truncate(start) // if this fails too, the next run cuts the torn line off
		return err
	}
	o.end += size
	if err := o.record(request, span{Offset: start, Size: size - 1}, r.status != http.StatusOK); err != nil {
		return err
	}
	if time.Since(o.synced) < syncInterval {
		return nil
	}
	err = o.file.Sync()
	o.synced = time.Now()
	return err
}

// putInOrder replaces a complete output with a copy in the input's order, unless it has that order already.
func (o *output) putInOrder(ctx context.Context) error {
	sorted := beside(o.path, "sorted")
	os.Remove(sorted) // a run that was killed may have left one
	if ordered, err := o.inOrder(); ordered || err != nil {
		return err
	}
	defer os.Remove(sorted)
	info, err := o.file.Stat()
	if err != nil {
		return err
	}
	copied, err := os.OpenFile(sorted, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_ = copied.Chmod(info.Mode().Perm()) // undoes the umask, on the file systems that have modes
	err = o.copyInOrder(ctx, copied)
	if err := errors.Join(err, copied.Sync(), copied.Close()); err != nil {
		return err
	}
	o.file.Close() // Windows does not replace an open file
	return atomic.ReplaceFile(sorted, o.path)
}

func (o *output) inOrder() (bool, error) {
	var next int64
	for request := range o.requests {
		s, err := o.spans.get(request)
		if err != nil || s.Offset != next {
			return false, err
		}
		next += s.Size + 1
	}
	return true, nil
}

func (o *output) copyInOrder(ctx context.Context, to io.Writer) error {
	o.writer.Reset(to)
	for request := range o.requests {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		s, err := o.spans.get(request)
		if err != nil {
			return err
		}
		if _, err := io.CopyN(o.writer, io.NewSectionReader(o.file, s.Offset, s.Size), s.Size); err != nil {
			return err
		}
		if err := o.writer.WriteByte('\n'); err != nil {
			return err
		}
	}
	return o.writer.Flush()
}

func (o *output) close() {
	info, err := o.file.Stat()
	o.file.Close()
	if o.unused && err == nil && info.Size() == 0 {
		os.Remove(o.path)
	}
	o.unlock()
}
