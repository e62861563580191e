package cuda

import (
	"unsafe"

	"lathe/internal/backend/cuda/kernel"
)

// Only the sampler reads a grammar's masks, so the host makes them while the device runs the step's layers:
//
//	device:  step N, sampler │ step N+1, drafts │ step N+1, layers          │ step N+1, sampler
//	host:                    │ commits step N   │ makes the masks of N+1, and queues its sampler
//
// The layers therefore compute every row, before anyone knows whether the row will have a mask. A row that gets none is
// treated like a rejected draft.

// lacksMasks reports whether the batch has no mask for some of the sequence's output rows, although they need one.
func (s *stagedSeq) lacksMasks() bool { return s.Guided && len(s.Masks) < s.outputs() }

// downloadDrafts has the upload of the target pass's tables also copy a guided sequence's drafts to the host. Where
// they lie depends on how many drafts the step in flight will accept, so the copy covers every possible place.
func (e *Executor) downloadDrafts(f *frame, seq *stagedSeq) {
	f.lacksMasks = true
	if seq.deviceDrafts == 0 {
		return
	}
	seq.tailStart = seq.slot.certain + seq.Rows
	end := min(seq.slot.reach+seq.Rows+seq.SpecRows(), e.slotTokens)
	seq.tail = place[int32](f, end-seq.tailStart)
	from := pointer[uint32](e.tokens) + kernel.Pointer[uint32](4*(seq.Slot*e.slotTokens+seq.tailStart))
	f.copyWords(kernel.Pointer[uint32](addressOf(seq.tail)), from, len(seq.tail))
}

// drafts returns the sequence's host drafts and then its device drafts. All earlier steps must have been collected.
func (s *stagedSeq) drafts() []int32 {
	if s.deviceDrafts == 0 {
		return s.HostDrafts
	}
	first := s.slot.reach - s.SpecRows()
	drafts := s.tail[first-s.tailStart:][:s.SpecRows()]
	copy(drafts, s.HostDrafts) // the slot has only those that the drafter has read
	return drafts
}

// supplyMasks asks the frame's MaskSource for the missing masks, and patches them into the target pass's tables.
func (e *Executor) supplyMasks(f *frame) {
	if f != e.inFlight[0] {
		panic("cuda: a batch needs its masks before the earlier batches have been waited for")
	}
	if f.needsDrafts() {
		e.queue.Await(f.downloaded)
	}
	if e.queue.Err() != nil {
		return // Wait reports the error
	}
	t := &e.tables
	t.seeds = 0
	for i := range f.seqs {
		seq, staged := &f.seqs[i], &t.seqs[i]
		if seq.lacksMasks() {
			seq.usedOutputs = f.askForMasks(i, t.outputs[staged.FirstOutput:][:staged.Outputs])
			staged.Outputs = int32(seq.usedOutputs)
		}
		// An MTP head drafts from the last accepted row, and a withheld sequence has none.
		if seq.usedOutputs == 0 {
			staged.Seed = -1
		} else if staged.Seed >= 0 {
			staged.Seed = int32(t.seeds)
			t.seeds++
		}
	}
	patch(f, e.outputs, 0, t.outputs...)
	patch(f, e.seqs, 0, t.seqs...)
	patch(f, e.step, int(unsafe.Offsetof(kernel.Step{}.Seeds))/sizeOf[int32](), int32(t.seeds))
	f.applyPatches(e.queue)
}

// needsDrafts reports whether some mask depends on the device's drafts.
func (f *frame) needsDrafts() bool {
	for i := range f.seqs {
		if f.seqs[i].tail != nil {
			return true
		}
	}
	return false
}

// askForMasks gives sequence i's output rows their missing masks, and returns how many of the rows now have one.
func (f *frame) askForMasks(i int, outputs []kernel.Output) int {
	seq := &f.seqs[i]
	drafts := seq.drafts()
	for row := len(seq.Masks); row < len(outputs); row++ {
		mask, allowed := f.masks.Mask(i, drafts[:row])
		if !allowed {
			return row
		}
		outputs[row].Mask = pin(f, mask)
	}
	return len(outputs)
}
