package testenv

import (
	"testing"

	"lathe/internal/checkpoint/hub"
)

// Model returns the folder of a Hub model, which it downloads into the standard cache if need be.
func Model(t testing.TB, name string) string {
	t.Helper()
	dir, err := hub.Resolve(t.Context(), name, hub.Options{})
	Need(t, "the model "+name, err)
	return dir
}

// ChatModelName is the smallest real model that can hold a conversation.
const ChatModelName = "HuggingFaceTB/SmolLM2-135M-Instruct"

// ChatModel returns that model's folder.
func ChatModel(t testing.TB) string {
	t.Helper()
	return Model(t, ChatModelName)
}
