package runbatch

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
)

// A result is the answer to a request.
type result struct {
	customID  json.RawMessage // may be nil
	status    int
	requestID string
	// body is the reply or, unless the status is 200, the error. It is JSON on one line.
	body io.Reader
}

// refusal is the result for a request that the server gave no answer to. Its error has the server's form.
func refusal(r request, lineNumber int64, problem *apierror.Error) result {
	kind := "invalid_request_error"
	if problem.Status >= http.StatusInternalServerError {
		kind = "server_error"
	}
	body := wire.MarshalPlain(map[string]any{"error": map[string]any{
		"message": fmt.Sprintf("line %d: %s", lineNumber, problem.Message), "type": kind,
		"param": wire.StringOrNull(problem.Param), "code": wire.StringOrNull(problem.Code),
	}})
	return result{customID: r.customID, status: problem.Status, requestID: rand.Text(), body: bytes.NewReader(body)}
}

// A resultID is the id of a line of output. It holds all that resuming needs to know of the line.
type resultID struct {
	input, fingerprint string // digests
	request            int64
}

const digestBytes = 8

func fingerprintDigest(fingerprint string) string {
	sum := sha256.Sum256([]byte(fingerprint))
	return hex.EncodeToString(sum[:digestBytes])
}

// linePrefix starts every line that a run writes.
const linePrefix = `{"id":"batch_req_`

// idPattern allows spaces, which a script that drops the failed lines adds if it writes the others with json.dumps.
var idPattern = regexp.MustCompile(`^\{\s*"id"\s*:\s*"batch_req_([0-9a-f]{16})_([0-9a-f]{16})_(\d{1,18})"\s*,`)

// hasFailed reads the status from the start of a line of output.
func hasFailed(text []byte) bool {
	return gjson.GetBytes(text, "response.status_code").Int() != http.StatusOK
}

// parseID reads the id at the start of a line of output.
func parseID(text []byte) (id resultID, ok bool) {
	match := idPattern.FindSubmatch(text)
	if match == nil {
		return id, false
	}
	request, err := strconv.ParseInt(string(match[3]), 10, 64)
	return resultID{input: string(match[1]), fingerprint: string(match[2]), request: request}, err == nil
}

// encode returns the line of output, with its newline. As in vLLM, an error is in error, and the body is then null.
func (r result) encode(id resultID) io.Reader {
	customID := r.customID
	if customID == nil {
		customID = json.RawMessage("null")
	}
	head := fmt.Sprintf(`%s%s_%s_%d","custom_id":%s,"response":{"status_code":%d,"request_id":%s,"body":`,
		linePrefix, id.input, id.fingerprint, id.request, customID, r.status, wire.MarshalPlain(r.requestID))
	tail := `},"error":null}`
	if r.status != http.StatusOK {
		head += `null},"error":`
		tail = "}"
	}
	return io.MultiReader(strings.NewReader(head), r.body, strings.NewReader(tail+"\n"))
}
