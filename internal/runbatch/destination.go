package runbatch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
)

// A destination is where the results go. A URL or a pipe cannot be read back, so its results are gathered in a staging
// file, from which a run resumes as from any output.
type destination struct {
	// Exactly one of these is set. stream is - or the path of a pipe or a device.
	file, url, stream string
	// stagingDir is empty for a file.
	stagingDir string
}

func findDestination(name, tempDir string, input *source) (d destination, err error) {
	info, _ := os.Stat(name) // any reason other than a missing file is reported when the file is opened
	switch {
	case isURL(name):
		if _, err := url.Parse(name); err != nil {
			return d, errors.New("--output-file is not a valid URL")
		}
		d.url = name
	case name == "-":
		d.stream = name
	case info == nil:
		return destination{file: name}, nil
	case info.IsDir():
		return d, fmt.Errorf("--output-file: %s is a folder", name)
	case !info.Mode().IsRegular():
		d.stream = name
	case input.info != nil && os.SameFile(info, input.info):
		return d, errors.New("--input-file and --output-file are the same file")
	default:
		return destination{file: name}, nil
	}

	d.stagingDir = tempDir
	if tempDir == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			return d, fmt.Errorf("%w; give --output-tmp-dir a folder for the results", err)
		}
		d.stagingDir = filepath.Join(cache, "lathe", "batch")
	}
	return d, os.MkdirAll(d.stagingDir, 0o700)
}

// stagingFile returns the same name whenever an input goes to this destination. A URL's query is left out, because a
// signed URL has a new one after it has expired.
func (d destination) stagingFile(inputDigest string) string {
	address, _, _ := strings.Cut(d.url, "?")
	name := sha256.Sum256([]byte(inputDigest + address + d.stream))
	return filepath.Join(d.stagingDir, fmt.Sprintf("lathe-batch-%x.jsonl", name[:8]))
}

// deliver sends a finished staging file, and then removes it.
func (d destination) deliver(ctx context.Context, path string) error {
	if d.file != "" {
		return nil
	}
	results, err := os.Open(path)
	if err != nil {
		return err
	}
	if d.url != "" {
		err = upload(ctx, d.url, results)
	} else {
		err = copyToStream(d.stream, results)
	}
	results.Close()
	if err != nil {
		return fmt.Errorf("sending the output: %w", err)
	}
	return os.Remove(path)
}

func copyToStream(name string, results io.Reader) (err error) {
	stream := os.Stdout
	if name != "-" {
		if stream, err = os.OpenFile(name, os.O_WRONLY, 0); err != nil {
			return err
		}
		defer stream.Close()
	}
	_, err = io.Copy(stream, results)
	return err
}

func upload(ctx context.Context, address string, results *os.File) error {
	info, err := results.Stat()
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, address, http.NoBody)
	if err != nil {
		return err
	}
	if info.Size() > 0 {
		// Object stores refuse a body of unknown length. GetBody lets the client follow a redirect.
		whole := func() io.ReadCloser { return io.NopCloser(io.NewSectionReader(results, 0, info.Size())) }
		request.ContentLength = info.Size()
		request.Body = whole()
		request.GetBody = func() (io.ReadCloser, error) { return whole(), nil }
	}
	response, err := send(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func isURL(name string) bool {
	return strings.HasPrefix(name, "http://") || strings.HasPrefix(name, "https://")
}

// send makes a request that must succeed. Its errors name only the host, because a signed URL is a secret.
func send(request *http.Request) (*http.Response, error) {
	response, err := http.DefaultClient.Do(request)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if err != nil {
		return nil, fmt.Errorf("%s at %s: %w", request.Method, request.URL.Host, err)
	}
	if response.StatusCode/100 != 2 {
		response.Body.Close()
		return nil, fmt.Errorf("%s at %s: status %s", request.Method, request.URL.Host, response.Status)
	}
	return response, nil
}
