package openai

import (
	"encoding/binary"
	"fmt"
	"strings"

	"lathe/internal/frontend"
)

// npyFile returns routed experts as a NumPy file of format 1.0, or nil for nil. encoding/json writes those bytes in
// base64, which completes vLLM's encoding.
func npyFile(e *frontend.RoutedExperts) []byte {
	if e == nil {
		return nil
	}
	const magic, lengthBytes, alignment = "\x93NUMPY\x01\x00", 2, 64
	dtype := "|u1"
	if e.ExpertBytes() == 2 {
		dtype = "<u2"
	}
	header := fmt.Sprintf("{'descr': '%s', 'fortran_order': False, 'shape': (%d, %d, %d), }",
		dtype, len(e.Numbers)/e.TokenBytes(), e.Layers, e.TopK)
	padding := alignment - 1 - (len(magic)+lengthBytes+len(header))%alignment
	header += strings.Repeat(" ", padding) + "\n"

	file := binary.LittleEndian.AppendUint16([]byte(magic), uint16(len(header)))
	file = append(file, header...)
	return append(file, e.Numbers...)
}
