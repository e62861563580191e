// Package fingerprint hashes what a reply depends on, other than its request. It owns the version of the arithmetic,
// and the hash of the weights, which the disk cache shares. The loader decides what goes into a fingerprint.
//
// These always hold:
//   - A hash depends only on content, so it is the same on every machine.
//   - The weights are hashed as they are loaded. Nothing is remembered between starts, so no hash can be stale.
//
// The hashes tell honest differences apart. They do not prove that nobody has tampered with a checkpoint.
package fingerprint

import (
	"crypto/sha256"
	"fmt"
)

// Of returns the system_fingerprint of some settings, which may be any plain data. Zero fields are left out, so a new
// setting keeps the old fingerprints for as long as it has its zero value.
func Of(settings any) string {
	hash := sha256.Sum256(newEncoder(nil).encodeAll(settings))
	return fmt.Sprintf("fp_%x", hash[:8])
}
