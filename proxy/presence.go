package proxy

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// presence is a context that ends when the caller hangs up or closes its sending half, even behind
// data that has not been read. The socket is watched only once somebody waits for that, which most
// requests never do.
type presence struct {
	conn  *conn
	watch sync.Once
	gone  chan struct{}
	key   int32 // with hangUps
}

func (*presence) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*presence) Value(any) any               { return nil }

func (p *presence) Done() <-chan struct{} {
	p.watch.Do(func() { p.key, p.gone = p.conn.proxy.hangUps.watch(p.conn) })
	return p.gone
}

func (p *presence) Err() error {
	socket := []unix.PollFd{{Events: unix.POLLRDHUP}}
	err := p.conn.control(func(fd int) error {
		socket[0].Fd = int32(fd)
		_, _ = unix.Poll(socket, 0) // a signal interrupts it only if there is no event
		return nil
	})
	if err == nil && socket[0].Revents == 0 {
		return nil
	}
	p.Done()
	p.conn.proxy.hangUps.tell(p.key)
	return context.Canceled
}

// end stops the watching.
func (p *presence) end() {
	if p.gone != nil {
		p.conn.proxy.hangUps.forget(p.conn, p.key)
	}
}
