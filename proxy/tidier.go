package proxy

import (
	"runtime/debug"
	"sync"
	"time"
)

const (
	// So many requests leave enough garbage to be worth handing back.
	untidyRequests = 500
	quietTime      = time.Second
)

// tidier gives memory back once a busy spell is over. An idle Go program takes minutes to do that.
type tidier struct {
	upstream *upstream

	mu       sync.Mutex
	requests int // since the last time
	timer    *time.Timer
}

// closed counts a connection that has ended after so many requests.
func (t *tidier) closed(requests int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch t.requests += max(requests, 1); {
	case t.requests < untidyRequests:
	case t.timer == nil:
		t.timer = time.AfterFunc(quietTime, t.tidy)
	default:
		t.timer.Reset(quietTime)
	}
}

func (t *tidier) tidy() {
	t.mu.Lock()
	t.requests = 0
	t.mu.Unlock()
	t.upstream.close()
	debug.FreeOSMemory() // only ages the pooled buffers
	debug.FreeOSMemory()
}
