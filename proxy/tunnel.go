package proxy

import (
	"bufio"
	"context"
	"time"

	"github.com/metagate/metagate/internal/audit"
	"github.com/metagate/metagate/internal/gate"
)

// accessDenied is a fatal TLS alert. Google's client takes it, unlike a refused connection, as
// the sign to fall back to HTTP.
const accessDenied = "\x15\x03\x03\x00\x02\x02\x31"

// tunnel decides on a TLS connection as a whole.
func (c *conn) tunnel(ctx context.Context) {
	p := c.proxy
	request := p.catalogue.Load().Tunnel(c.placed.Origin.Destination)
	hello := bufio.NewReader(c)
	_ = c.SetReadDeadline(time.Now().Add(readTimeout))
	if _, err := hello.Peek(1); err != nil {
		return
	}
	if !p.rate.Allow(c.placed.Agent) {
		p.trail.Note(audit.NewDecision(&c.placed.Caller, &request, gate.Ruling{Cause: gate.ByLimit}))
		_, _ = c.Write([]byte(accessDenied))
		return
	}

	present := &presence{conn: c}
	party := c.party()
	answer := p.decider.Ask(present, &party.Caller, &request, gate.Asking{Before: func() gate.Ruling {
		ruling, _ := p.scout.look(party.Egress(), &request)
		return ruling
	}})
	present.end()
	_ = c.SetReadDeadline(time.Time{})

	if answer.Verdict == gate.Allow && ctx.Err() == nil {
		if l, err := dial(ctx, route{request.Endpoint, party.Egress()}); err == nil {
			defer l.Close()
			if p.trail.Commit(receipt(&party.Caller, &request, answer.Ruling, &reply{})) == nil {
				answer.Settle(true)
				c.splice(l.Conn, hello, nil)
				return
			}
		}
	}
	answer.Settle(false)
	_, _ = c.Write([]byte(accessDenied))
}
