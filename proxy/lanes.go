package proxy

import (
	"sync"
	"time"
)

const (
	lanesPerAgent = 32
	// laneTime keeps long polls from holding up the requests that were released with them.
	laneTime = 100 * time.Millisecond
)

// lanes spread out the requests that one approval releases: metadata services limit connections.
type lanes struct {
	byAgent sync.Map // of channels
}

// enter waits for a free lane, and returns what leaves it.
func (l *lanes) enter(agent string) (leave func()) {
	stored, _ := l.byAgent.LoadOrStore(agent, make(chan struct{}, lanesPerAgent))
	taken := stored.(chan struct{})
	taken <- struct{}{}
	overdue := time.AfterFunc(laneTime, func() { <-taken })
	return func() {
		if overdue.Stop() {
			<-taken
		}
	}
}
