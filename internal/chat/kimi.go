package chat

import "lathe/internal/chat/reply"

// numberCallIDs gives every call, and its results, the id that Kimi writes for that call. Kimi's templates show the
// id in place of the tool's name, so any other id would hide which tool was called, and the model would copy its
// form. An id depends only on earlier messages, so later turns hit the prefix cache. The calls are changed in place.
func numberCallIDs(messages []Message) {
	shown := map[string]string{} // by the client's id; a client may reuse an id in a later turn
	number := 0
	for i := range messages {
		m := &messages[i]
		if id, known := shown[m.ToolCallID]; known && m.Role == "tool" {
			m.ToolCallID = id
		}
		for j := range m.ToolCalls {
			call := &m.ToolCalls[j]
			id := reply.KimiCallID(call.Name, number)
			shown[call.ID] = id
			call.ID = id
			number++
		}
	}
}
