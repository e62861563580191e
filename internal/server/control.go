package server

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/control"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
)

// A Controlled model is one whose engines the development routes can pause, put to sleep and reload.
type Controlled struct {
	*control.Controller
	// HasDisk says that there is a disk tier, which the controller does not clear.
	HasDisk bool
}

// Control hands the development routes their controller. It must be called before Ready.
func (s *Server) Control(c Controlled) { s.controlled = c }

// developmentRoutes have the paths, parameters and replies of vLLM's.
func (s *Server) developmentRoutes() []route {
	const get, post = "GET, HEAD", "POST"
	return []route{
		{methods: post, pattern: "/reset_prefix_cache", handle: s.resetPrefixCache},
		{methods: post, pattern: "/pause", handle: s.withController(pause)},
		{methods: post, pattern: "/resume", handle: s.withController(resume)},
		{methods: get, pattern: "/is_paused", handle: s.withController(showPaused("is_paused"))},
		{methods: post, pattern: "/sleep", handle: s.withController(sleep)},
		{methods: post, pattern: "/wake_up", handle: s.withController(wakeUp)},
		// In vLLM a pause is sleep of level 0, so the two questions have one answer.
		{methods: get, pattern: "/is_sleeping", handle: s.withController(showPaused("is_sleeping"))},
		{methods: post, pattern: "/collective_rpc", handle: s.withController(callMethod)},
	}
}

type controlHandler func(*httpcall.Call, *control.Controller) (reply object, _ error)

func (s *Server) withController(handle controlHandler) func(*httpcall.Call) error {
	return func(hc *httpcall.Call) error {
		if s.controlled.Controller == nil {
			return apierror.NotFound("this route needs the flags --enable-sleep-mode and --api-key")
		}
		reply, err := handle(hc, s.controlled.Controller)
		switch {
		case errors.Is(err, control.ErrRefused):
			return apierror.Wrap(http.StatusBadRequest, control.ErrRefused, err)
		case errors.Is(err, control.ErrAsleep):
			return apierror.Wrap(http.StatusConflict, control.ErrAsleep, err)
		case err != nil:
			return err
		}
		return hc.Reply(http.StatusOK, reply)
	}
}

// resetPrefixCache always succeeds. What cannot be cleared is hidden from later requests instead.
func (s *Server) resetPrefixCache(hc *httpcall.Call) error {
	evenIfBusy, err := readSwitch(hc.Request.URL.Query(), "reset_running_requests", false)
	if err != nil {
		return err
	}
	cleared := false
	if c := s.controlled; c.Controller != nil && !c.HasDisk {
		cleared, err = c.ClearCache(hc.Context(), evenIfBusy)
		if err != nil {
			return err
		}
	}
	if !cleared {
		hc.Frontend.ResetPrefixCache()
	}
	return hc.Reply(http.StatusOK, object{"success": true})
}

func pause(hc *httpcall.Call, c *control.Controller) (object, error) {
	query := hc.Request.URL.Query()
	mode, err := readMode(query)
	if err != nil {
		return nil, err
	}
	clearCache, err := readSwitch(query, "clear_cache", true)
	if err != nil {
		return nil, err
	}
	return object{"status": "paused"}, c.Pause(hc.Context(), mode, clearCache)
}

func resume(hc *httpcall.Call, c *control.Controller) (object, error) {
	return object{"status": "resumed"}, c.Resume(hc.Context())
}

func showPaused(field string) controlHandler {
	return func(_ *httpcall.Call, c *control.Controller) (object, error) {
		return object{field: c.State().Paused()}, nil
	}
}

func sleep(hc *httpcall.Call, c *control.Controller) (object, error) {
	query := hc.Request.URL.Query()
	mode, err := readMode(query)
	if err != nil {
		return nil, err
	}
	level := 1
	if query.Has("level") {
		level, err = strconv.Atoi(query.Get("level"))
	}
	if err != nil || level < 0 || level > 2 {
		return nil, apierror.Invalid("level", "must be 0, 1 or 2")
	}
	return object{"status": "sleeping", "level": level}, c.Sleep(hc.Context(), level, mode)
}

func wakeUp(hc *httpcall.Call, c *control.Controller) (object, error) {
	known := map[string]control.Tags{"weights": control.TagWeights, "kv_cache": control.TagKVCache, "scheduling": 0}
	names := hc.Request.URL.Query()["tags"]
	var tags control.Tags
	if len(names) == 0 {
		tags = control.AllTags
	}
	for _, name := range names {
		tag, ok := known[name]
		if !ok {
			return nil, apierror.Invalid("tags", "must each be weights, kv_cache or scheduling")
		}
		tags |= tag
	}
	awake, err := c.Wake(hc.Context(), tags)
	status := "sleeping"
	if awake {
		status = "awake"
	}
	return object{"status": status, "tags": names}, err
}

// callMethod serves the one method of vLLM's workers that has a meaning here.
func callMethod(hc *httpcall.Call, c *control.Controller) (object, error) {
	folder, err := httpcall.Receive(hc, readReload)
	if err != nil {
		return nil, err
	}
	err = c.Reload(hc.Context(), folder)
	return object{"results": []any{nil}, "system_fingerprint": hc.Frontend.Identity().Fingerprint}, err
}

// readReload returns the folder that a call of reload_weights names, or "" if it names none.
func readReload(hc *httpcall.Call, body []byte) (string, error) {
	var call struct {
		Method string         `json:"method"`
		Args   []any          `json:"args"`
		Kwargs map[string]any `json:"kwargs"`
	}
	if err := wire.Decode(body, wire.PlainBody, hc.Memory, &call); err != nil {
		return "", err
	}
	hc.ReleaseWorker()
	if call.Method != "reload_weights" {
		return "", apierror.Unsupported("method", "must be reload_weights")
	}
	if len(call.Args) > 0 {
		return "", apierror.Unsupported("args", "must be empty; name the folder in kwargs.weights_path")
	}
	var folder string
	for name, value := range call.Kwargs {
		switch {
		case value == nil && name == "weights_path", value == true && name == "is_checkpoint_format":
		case name == "weights_path":
			folder, _ = value.(string)
			if folder == "" {
				return "", apierror.Invalid("kwargs.weights_path", "must be the path of a folder")
			}
		default:
			return "", apierror.Unsupported("kwargs", "may have only weights_path, but has %s", apierror.Quote(name))
		}
	}
	return folder, nil
}

func readMode(query url.Values) (control.Mode, error) {
	if !query.Has("mode") {
		return control.Abort, nil
	}
	mode := control.Mode(query.Get("mode"))
	if mode != control.Abort && mode != control.Wait && mode != control.Keep {
		return "", apierror.Invalid("mode", "must be abort, wait or keep")
	}
	return mode, nil
}

// readSwitch reads a boolean parameter, in any of the spellings that FastAPI takes.
func readSwitch(query url.Values, name string, otherwise bool) (bool, error) {
	value := strings.ToLower(query.Get(name))
	switch {
	case !query.Has(name):
		return otherwise, nil
	case slices.Contains([]string{"true", "t", "1", "yes", "y", "on"}, value):
		return true, nil
	case slices.Contains([]string{"false", "f", "0", "no", "n", "off"}, value):
		return false, nil
	}
	return false, apierror.Invalid(name, "must be true or false")
}
