// Package disk is the KV cache's disk tier. It keeps offloaded pages in files, across restarts.
//
// It is only a cache: any error costs nothing but recomputation. A page is used only if its checksum is right, and if
// it was written under the same identity, which stands for the model, the binary and the device.
package disk

import (
	"container/list"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"sync"
	"time"

	"lathe/internal/kvcache"
)

// Options describe a store.
type Options struct {
	Dir string
	// Bytes limits the total size of the files, including those that were written under other identities.
	Bytes int
	// Identity is a hash of everything, besides its tokens, that a page's bits depend on.
	Identity [sha256.Size]byte
	// HostPage returns the memory of a host page, in pieces. Read and Write call it.
	HostPage func(int32) [][]byte
	// HostPages is the number of host pages, which bounds the reads and writes that can be pending.
	HostPages int
	Log       *slog.Logger
}

// Store implements engine.Disk.
type Store struct {
	options       Options
	folder        folder
	reads, writes chan job
	workers       sync.WaitGroup
	ready         chan struct{}
	warnOnce      sync.Once
	// progress gets a value whenever the file system has answered. Only Open reads it.
	progress chan struct{}

	mu       sync.Mutex
	files    map[name]*list.Element
	byAge    list.List // of file, least recently used first
	used     int       // the bytes of all files, including those being written
	fileSize int       // the size of this identity's files; zero until a page has been read or written
	outcomes []kvcache.Outcome
	readTime time.Duration // a moving average
	lastRead time.Time
	closed   bool
	// busySince is when each worker began its current job, or zero if the worker is idle.
	busySince [readers + writers]time.Time
}

// A name is a page's key combined with the store's identity. It names the page's file.
type name [sha256.Size]byte

type file struct {
	name name
	size int
}

type job struct {
	name     name
	hostPage int32
	data     [][]byte
}

const readers, writers = 4, 2

// HangTime is how long a read or write may take before Close gives up on it.
const HangTime = 5 * time.Second

// OpenTime is how long Open waits for the file system's next answer. It allows for a disk to spin up or a share to be
// mounted. Opening a large folder may take longer in total.
const OpenTime = 15 * time.Second

// ErrHung says that a call to the file system has been left running. If Close returns it, that call may still be
// using a host page.
var ErrHung = errors.New("the disk cache does not answer")

// Open locks a folder for this process, and finds the pages in it. It returns ErrHung if the file system is
// silent for OpenTime.
func Open(o Options) (*Store, error) { return openWith(o, (*Store).openFolder) }

// openWith lets tests stand in for a file system that hangs.
func openWith(o Options, openFolder func(*Store) error) (*Store, error) {
	s := &Store{
		options:  o,
		reads:    make(chan job, o.HostPages),
		writes:   make(chan job, o.HostPages),
		ready:    make(chan struct{}, 1),
		progress: make(chan struct{}, 1),
		files:    map[name]*list.Element{},
	}
	opened := make(chan error, 1)
	go func() {
		err := openFolder(s)
		if err == nil {
			s.makeRoom(0)
		}
		opened <- err
	}()
	if err := s.awaitOpening(opened); err != nil {
		return nil, err
	}
	for n := range readers {
		s.workers.Go(func() { s.work(n, s.reads, s.read) })
	}
	for n := range writers {
		s.workers.Go(func() { s.work(readers+n, s.writes, s.write) })
	}
	return s, nil
}

func (s *Store) awaitOpening(opened <-chan error) error {
	for {
		select {
		case err := <-opened:
			return err
		case <-s.progress:
		case <-time.After(OpenTime):
			go func() {
				<-opened
				s.folder.release() // a lock that is acquired late must not keep other servers out
			}()
			return fmt.Errorf("%w: %s was silent for %v", ErrHung, s.options.Dir, OpenTime)
		}
	}
}

func (s *Store) noteProgress() {
	select {
	case s.progress <- struct{}{}:
	default:
	}
}

// Close drops the jobs that have not begun, and waits for the others. It returns ErrHung as soon as any job has been
// running for HangTime, which may be at once.
func (s *Store) Close() error {
	oldest := time.Now()
	s.mu.Lock()
	s.closed = true
	for _, began := range s.busySince {
		if !began.IsZero() && began.Before(oldest) {
			oldest = began
		}
	}
	s.mu.Unlock()
	close(s.reads)
	close(s.writes)
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.workers.Wait()
		s.folder.release()
	}()
	select {
	case <-done:
		return nil
	case <-time.After(HangTime - time.Since(oldest)):
		return ErrHung
	}
}

// Used returns the total size of the files.
func (s *Store) Used() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// Size returns how much the files may take.
func (s *Store) Size() int { return s.options.Bytes }

func (s *Store) nameOf(key kvcache.Key) (n name) {
	subtle.XORBytes(n[:], key[:], s.options.Identity[:])
	return n
}

// Has implements kvcache.Disk.
func (s *Store) Has(key kvcache.Key) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.files[s.nameOf(key)] != nil
}

// Touch implements kvcache.Disk.
func (s *Store) Touch(key kvcache.Key) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.files[s.nameOf(key)]
	if e != nil {
		s.byAge.MoveToBack(e)
	}
	return e != nil
}

// Read implements kvcache.Disk.
func (s *Store) Read(key kvcache.Key, hostPage int32) {
	s.Touch(key)
	s.reads <- job{s.nameOf(key), hostPage, s.options.HostPage(hostPage)}
}

// Write implements kvcache.Disk.
func (s *Store) Write(key kvcache.Key, hostPage int32) {
	s.writes <- job{s.nameOf(key), hostPage, s.options.HostPage(hostPage)}
}

// Outcomes implements kvcache.Disk.
func (s *Store) Outcomes(to []kvcache.Outcome) []kvcache.Outcome {
	s.mu.Lock()
	defer s.mu.Unlock()
	to = append(to, s.outcomes...)
	s.outcomes = s.outcomes[:0]
	return to
}

// Ready implements engine.Disk.
func (s *Store) Ready() <-chan struct{} { return s.ready }

// Pages implements kvcache.Disk. It is zero until a page has been read or written: the files found at the
// start may be another model's, or empty after a power failure.
func (s *Store) Pages() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fileSize == 0 {
		return 0
	}
	return s.options.Bytes / s.fileSize
}

// ReadSeconds implements kvcache.Disk. The figure halves every minute without a read, so that a disk that was once too
// slow to be worth reading is tried again.
func (s *Store) ReadSeconds() float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.readTime.Seconds() / readers * math.Exp2(-time.Since(s.lastRead).Minutes())
}

func (s *Store) work(worker int, jobs <-chan job, do func(job) (lost bool)) {
	for j := range jobs {
		s.mu.Lock()
		closed := s.closed
		s.busySince[worker] = time.Now()
		s.mu.Unlock()
		if closed {
			return
		}
		lost := do(j)
		s.mu.Lock()
		s.busySince[worker] = time.Time{}
		s.outcomes = append(s.outcomes, kvcache.Outcome{HostPage: j.hostPage, Lost: lost})
		s.mu.Unlock()
		select {
		case s.ready <- struct{}{}:
		default:
		}
	}
}

func (s *Store) read(j job) (lost bool) {
	began := time.Now()
	err := readPage(s.path(j.name), j.name, j.data)
	s.mu.Lock()
	const averagedReads = 16
	s.readTime += (time.Since(began) - s.readTime) / averagedReads
	s.lastRead = time.Now()
	if err != nil {
		s.forget(j.name)
	} else {
		s.fileSize = sizeOnDisk(headerBytes + length(j.data))
	}
	s.mu.Unlock()
	if os.IsNotExist(err) {
		s.keepFolder() // the other pages may have gone too
	} else if err != nil {
		s.warn(err)
		os.Remove(s.path(j.name))
	}
	return err != nil
}

func (s *Store) write(j job) (lost bool) {
	size := sizeOnDisk(headerBytes + length(j.data))
	if !s.keepFolder() || !s.makeRoom(size) {
		return false
	}
	err := writePage(s.path(j.name), j.name, j.data)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used -= size // makeRoom reserved it
	if err != nil {
		s.warn(err)
	} else {
		s.remember(file{j.name, size})
		s.fileSize = size
	}
	return false
}

func (s *Store) remember(f file) {
	s.forget(f.name)
	s.files[f.name] = s.byAge.PushBack(f)
	s.used += f.size
}

func (s *Store) forget(n name) {
	if e := s.files[n]; e != nil {
		s.used -= s.byAge.Remove(e).(file).size
		delete(s.files, n)
	}
}

// makeRoom deletes the least recently used files until a new file of some size fits. If it fits, makeRoom counts its
// bytes as used and returns true.
func (s *Store) makeRoom(size int) bool {
	var evicted []name
	s.mu.Lock()
	for s.used+size > s.options.Bytes && size <= s.options.Bytes && s.byAge.Len() > 0 {
		evicted = append(evicted, s.byAge.Front().Value.(file).name)
		s.forget(evicted[len(evicted)-1])
	}
	fits := s.used+size <= s.options.Bytes
	if fits {
		s.used += size
	}
	s.mu.Unlock()
	for _, n := range evicted {
		os.Remove(s.path(n))
		s.noteProgress()
	}
	return fits
}

func (s *Store) warn(err error) {
	s.warnOnce.Do(func() {
		s.options.Log.Warn(
			"the disk cache failed, so some prefixes will be computed again; later failures are not logged",
			"cause", err)
	})
}
