package openai

import (
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
)

// A modelCard has the fields of OpenAI, vLLM and Anthropic, because all their clients use the same route.
type modelCard struct {
	ID          string `json:"id"`
	Object      string `json:"object"`
	Created     int64  `json:"created"`
	OwnedBy     string `json:"owned_by"`
	Root        string `json:"root"`
	MaxModelLen int    `json:"max_model_len"`
	CacheDtype  string `json:"kv_cache_dtype"`

	Fingerprint string `json:"system_fingerprint"`
	Commit      any    `json:"commit"`

	Type           string `json:"type"`
	DisplayName    string `json:"display_name"`
	CreatedAt      string `json:"created_at"`
	Lifecycle      string `json:"lifecycle"`
	MaxInputTokens int    `json:"max_input_tokens"`
	MaxTokens      int    `json:"max_tokens"`
}

func newModelCard(fe *frontend.Frontend, name string) modelCard {
	identity := fe.Identity()
	return modelCard{
		ID: name, Object: "model", Created: fe.ReadyAt.Unix(), OwnedBy: "lathe", Root: fe.Root, MaxModelLen: fe.MaxLen,
		CacheDtype: fe.CacheDtype, Fingerprint: identity.Fingerprint, Commit: wire.StringOrNull(identity.Commit),
		Type: "model", DisplayName: name, CreatedAt: fe.ReadyAt.UTC().Format(time.RFC3339), Lifecycle: "active",
		MaxInputTokens: fe.MaxLen, MaxTokens: fe.MaxLen,
	}
}

// ListModels serves GET /v1/models.
func ListModels(hc *httpcall.Call) error {
	names, more, err := pageOfModels(hc.Frontend.Names, hc.Request.URL.Query())
	if err != nil {
		return err
	}
	cards := make([]modelCard, len(names))
	for i, name := range names {
		cards[i] = newModelCard(hc.Frontend, name)
	}
	list := object{"object": "list", "data": cards, "has_more": more, "first_id": nil, "last_id": nil}
	if len(names) > 0 {
		list["first_id"], list["last_id"] = names[0], names[len(names)-1]
	}
	return hc.Reply(http.StatusOK, list)
}

// pageOfModels applies Anthropic's paging parameters. more says that there are further names in the direction of
// paging.
func pageOfModels(names []string, query url.Values) (page []string, more bool, err error) {
	limit := len(names)
	if query.Has("limit") {
		limit, err = strconv.Atoi(query.Get("limit"))
		if err != nil || limit < 1 {
			return nil, false, apierror.Invalid("limit", "must be an integer of at least 1")
		}
	}
	if stages := slices.Concat(query["lifecycle"], query["lifecycle[]"]); len(stages) > 0 &&
		!slices.Contains(stages, "active") {
		return nil, false, nil
	}
	if query.Has("after_id") {
		at := slices.Index(names, query.Get("after_id"))
		if at < 0 {
			return nil, false, apierror.Invalid("after_id", "is not the id of a model")
		}
		names = names[at+1:]
	}
	if query.Has("before_id") {
		at := slices.Index(names, query.Get("before_id"))
		if at < 0 {
			return nil, false, apierror.Invalid("before_id", "is not the id of a model")
		}
		return names[max(0, at-limit):at], at > limit, nil
	}
	return names[:min(limit, len(names))], len(names) > limit, nil
}

// ShowModel serves GET /v1/models/{name}.
func ShowModel(hc *httpcall.Call) error {
	name := hc.Request.PathValue("name")
	if name == "" {
		return ListModels(hc)
	}
	if err := hc.Frontend.CheckModelName(name); err != nil {
		return err
	}
	return hc.Reply(http.StatusOK, newModelCard(hc.Frontend, name))
}
