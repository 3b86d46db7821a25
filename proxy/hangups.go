package proxy

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// hangUps watches all held connections at once. A goroutine that reads each would add a fifth to
// their memory.
type hangUps struct {
	epoll   int
	poller  *os.File // the same, for Go's poller to wait on
	stopped chan struct{}

	mu      sync.Mutex
	lastKey int32 // a file's number could be another connection's by the time its event is read
	waiting map[int32]chan struct{}
}

func watchHangUps() (*hangUps, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(epoll, true)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot watch connections: %w", err)
	}
	h := &hangUps{epoll: epoll, poller: os.NewFile(uintptr(epoll), "epoll"), stopped: make(chan struct{}), waiting: map[int32]chan struct{}{}}
	raw, err := h.poller.SyscallConn()
	if err != nil {
		return nil, err
	}
	go func() {
		defer close(h.stopped)
		_ = raw.Read(h.tellAll) // until close
	}()
	return h, nil
}

func (h *hangUps) close() {
	_ = h.poller.Close()
	<-h.stopped
}

func (h *hangUps) tellAll(uintptr) (done bool) {
	for events := make([]unix.EpollEvent, 64); ; {
		n, _ := unix.EpollWait(h.epoll, events, 0)
		if n <= 0 {
			return false
		}
		for _, event := range events[:n] {
			h.tell(event.Fd)
		}
	}
}

// watch returns a channel that is closed when the caller leaves, or at once if it cannot be watched.
func (h *hangUps) watch(c *conn) (key int32, gone chan struct{}) {
	h.mu.Lock()
	h.lastKey++
	key, gone = h.lastKey, make(chan struct{})
	h.waiting[key] = gone
	h.mu.Unlock()
	if c.control(func(fd int) error {
		return unix.EpollCtl(h.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: key})
	}) != nil {
		h.tell(key)
	}
	return key, gone
}

func (h *hangUps) tell(key int32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if gone := h.waiting[key]; gone != nil {
		delete(h.waiting, key)
		close(gone)
	}
}

func (h *hangUps) forget(c *conn, key int32) {
	_ = c.control(func(fd int) error { return unix.EpollCtl(h.epoll, unix.EPOLL_CTL_DEL, fd, nil) }) // a closed socket has left by itself
	h.tell(key)
}
