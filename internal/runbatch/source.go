package runbatch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// A source is where the input comes from.
type source struct {
	url string // empty unless the input is downloaded
	// opened and info are nil for a URL.
	opened *os.File
	info   fs.FileInfo
	piped  bool
	// file holds the input as UTF-8, once it has been staged.
	file *os.File
}

func openSource(name string) (s *source, err error) {
	if isURL(name) {
		return &source{url: name}, nil
	}
	s = &source{opened: os.Stdin}
	if name != "-" {
		if s.opened, err = os.Open(name); err != nil {
			return nil, fmt.Errorf("--input-file: %w", err)
		}
	}
	s.info, err = s.opened.Stat()
	if err == nil && s.info.IsDir() {
		err = fmt.Errorf("%s is a folder", name)
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("--input-file: %w", err)
	}
	s.piped = !s.info.Mode().IsRegular()
	return s, nil
}

// stage sets s.file. A file in UTF-8 is read in place. Any other input is copied to a scratch file, because requests
// are read more than once, and out of order.
func (s *source) stage(ctx context.Context, scratch *scratchFiles) (err error) {
	var from io.ReadCloser = s.opened
	if s.url != "" {
		if from, err = download(ctx, s.url); err != nil {
			return err
		}
		defer from.Close()
	} else if !s.piped && !isUTF16(s.opened) {
		s.file = s.opened
		return nil
	}
	if s.file, err = scratch.create(); err != nil {
		return err
	}

	// A read from a pipe cannot be interrupted, so a signal does not wait for the copy.
	copied := make(chan error, 1)
	go func() {
		_, err := io.Copy(s.file, transform.NewReader(from, unicode.BOMOverride(transform.Nop)))
		copied <- err
	}()
	select {
	case err := <-copied:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// isUTF16 looks for the byte-order mark of UTF-16, in which Windows PowerShell saves redirected output.
func isUTF16(f *os.File) bool {
	mark := make([]byte, 2)
	_, _ = f.ReadAt(mark, 0) // a file that cannot be read fails when it is indexed
	return bytes.Equal(mark, []byte{0xFF, 0xFE}) || bytes.Equal(mark, []byte{0xFE, 0xFF})
}

func download(ctx context.Context, address string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errors.New("--input-file is not a valid URL")
	}
	response, err := send(request)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

func (s *source) close() {
	if s.opened != nil && s.opened != os.Stdin {
		s.opened.Close()
	}
}
