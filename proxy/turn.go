package proxy

import (
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/elazarl/goproxy"

	"github.com/metagate/metagate/internal/audit"
	"github.com/metagate/metagate/internal/gate"
	"github.com/metagate/metagate/internal/metadata"
)

// turn is one request and its reply. As the request's context, it ends when the caller leaves.
type turn struct {
	presence
	request   *gate.Request
	answer    gate.Answer
	exchange  bool // request stands in for one to the reserved path
	held      bool
	delivered bool
	unread    bool // the caller may still be sending this request
	sender    *sender
	got       *reply
}

type turnKey struct{}

// Value lets goproxy's handler find the turn.
func (t *turn) Value(key any) any {
	if key == (turnKey{}) {
		return t
	}
	return nil
}

// take reads a request and answers it. It reports whether the connection is good for another.
func (t *turn) take(in *inbound) (again bool) {
	c := t.conn
	r, status, err := in.head()
	// A retired connection's client connects again, and is placed anew.
	if err != nil && status == 0 || c.retired.Load() {
		return false
	}
	t.sender, t.unread = newSender(c, r), err != nil || r.Body != http.NoBody
	var refusal *http.Response
	if err != nil {
		refusal = t.turnAway(&http.Request{}, status, causeOf(status), err.Error())
	} else {
		refusal = t.read(r, in)
	}
	if refusal != nil {
		t.sender.closing = t.sender.closing || t.unread
		t.sender.send(refusal)
		if t.unread {
			in.discardRest()
		}
		return !t.sender.closing
	}
	in.rest()
	defer t.settle()
	// goproxy takes only absolute URLs. The host is the address that was dialled, never the caller's word.
	r.URL.Scheme, r.URL.Host, r.Body = "http", c.host, http.NoBody
	c.proxy.engine.ServeHTTP(t.sender, r.WithContext(t))
	if t.sender.closing {
		c.cork()
	}
	t.sender.finish()
	return !t.sender.closing
}

func causeOf(status int) gate.Cause {
	if status == http.StatusRequestHeaderFieldsTooLarge || status == http.StatusRequestEntityTooLarge {
		return gate.ByLimit
	}
	return gate.ByAmbiguity
}

func (t *turn) settle() {
	t.end()
	t.got.recycle()
	if t.answer.Settle != nil {
		t.answer.Settle(t.delivered)
	}
}

// read classifies the request, or returns the reply that refuses it.
func (t *turn) read(r *http.Request, in *inbound) *http.Response {
	c, p := t.conn, t.conn.proxy
	if reply := t.probeReply(r); reply != nil {
		return reply
	}
	if !p.rate.Allow(c.placed.Agent) {
		return t.turnAway(r, http.StatusTooManyRequests, gate.ByLimit, "the agent sends more requests a second than limits.requests_per_second allows")
	}
	if status, err := checkForm(r); err != nil {
		return t.turnAway(r, status, gate.ByAmbiguity, err.Error())
	}
	body, status, err := in.body(r)
	if err != nil {
		return t.turnAway(r, status, causeOf(status), err.Error())
	}
	t.unread = false
	stripHopHeaders(r.Header)
	request, err := p.catalogue.Load().Classify(c.placed.Origin.Destination, r, body)
	if t.exchange = request.Route == metadata.RouteExchange; t.exchange {
		request, err = p.standIn(c.party().Egress())
	}
	if err != nil {
		return t.turnAway(r, http.StatusBadRequest, gate.ByAmbiguity, err.Error())
	}
	t.request = &request
	return nil
}

// turnAway refuses a request that was not classified.
func (t *turn) turnAway(r *http.Request, status int, cause gate.Cause, reason string) *http.Response {
	who := &t.conn.placed
	if cause != gate.ByLimit { // a flood is not worth a search for its process
		who = t.conn.party()
	}
	request := unclassified(t.conn, r)
	ruling := gate.Ruling{Cause: cause, Reason: reason}
	t.conn.proxy.trail.Note(audit.NewDecision(&who.Caller, request, ruling))
	reply := refusal(request, ruling)
	reply.StatusCode = status
	return reply
}

func unclassified(c *conn, r *http.Request) *gate.Request {
	const shown = 512
	return &gate.Request{
		Layer: gate.Network, Endpoint: c.placed.Origin.Destination, Method: r.Method[:min(len(r.Method), shown)],
		URL: "http://" + strings.TrimSuffix(c.host, ":80") + "/" + strings.TrimPrefix(r.RequestURI[:min(len(r.RequestURI), shown)], "/"),
	}
}

// decide returns nil if the request may be forwarded, and otherwise the reply.
func (t *turn) decide(r *http.Request) *http.Response {
	p, party := t.conn.proxy, t.conn.party()
	var nothing *reply
	pulse := heartbeat{client: t.conn}
	t.answer = p.decider.Ask(t, &party.Caller, t.request, gate.Asking{
		Before: func() (ruling gate.Ruling) {
			ruling, nothing = p.scout.look(party.Egress(), t.request)
			return ruling
		},
		Beat: func() time.Duration {
			if t.held = true; !needsHeartbeat(r, t.request) {
				return 0
			}
			return pulse.beat()
		},
	})
	pulse.finish()
	if t.held && t.Err() != nil {
		t.sender.closing = true // whatever else it had sent could use up an approval
	}
	switch {
	case t.answer.Verdict == gate.Allow:
		return nil
	case nothing != nil:
		return nothing.response()
	}
	return refusal(t.request, t.answer.Ruling)
}

// RoundTrip forwards the request as it was classified. Failures become replies of our own, since
// goproxy would hand the caller a bare 500.
func (t *turn) RoundTrip(r *http.Request, _ *goproxy.ProxyCtx) (*http.Response, error) {
	p, party := t.conn.proxy, t.conn.party()
	as := party.Egress()
	as.HopLimited = as.HopLimited && !p.decider.LiftsHopLimit(&party.Caller, t.request)

	if t.held {
		defer p.lanes.enter(party.Agent)()
	}
	var got *reply
	var err error
	if t.exchange {
		got, err = p.exchange(t, as, t.request)
	} else {
		got, err = p.upstream.send(t, t.request.Endpoint, as, outgoing(r, t.request), !t.request.Class.Sensitive())
	}
	if t.got = got; t.request.Route == metadata.RouteAzureProbe || t.request.Route == metadata.RouteGCPProbe {
		err = t.checkProbe(got, err)
	}
	if err != nil {
		return t.fail(upstreamFailure(t.request, err)), nil
	}
	left := func() bool { return t.answer.Cause == gate.ByOperator && t.Err() != nil }
	if t.request.Class.Sensitive() && !left() {
		if err := p.trail.Commit(receipt(&party.Caller, t.request, t.answer.Ruling, got)); err != nil {
			return t.fail(gate.Ruling{Cause: gate.ByError, Reason: "the receipt cannot be written to the audit trail: " + err.Error()}), nil
		}
	}
	// Syncing the receipt takes a while, in which an SDK may give up this attempt and start its next.
	if left() {
		return t.fail(gate.Ruling{Cause: gate.ByError, Reason: "the caller left before the reply arrived"}), nil
	}
	// A session token may have expired during the hold; the client gets a new one and tries again.
	t.delivered = got.status != http.StatusUnauthorized && got.status != http.StatusTooManyRequests && got.status < 500
	return got.response(), nil
}

// checkProbe keeps an SDK's probe from finding a cloud that is not there, or a token.
func (t *turn) checkProbe(got *reply, err error) error {
	switch {
	case err != nil:
		// These SDKs would take a 502 for their own cloud's passing fault, and retry it.
		t.sender.withhold()
		return err
	case t.request.Route != metadata.RouteAzureProbe:
		return nil
	case got.succeeded():
		return errors.New("it answered a probe that it should have refused")
	}
	t.conn.proxy.scout.overhearAzureProbe(t.request.Endpoint, t.conn.party().Egress(), got)
	return nil
}

// fail records that an allowed request got no reply, and tells the caller why.
func (t *turn) fail(ruling gate.Ruling) *http.Response {
	ruling.ID = t.answer.ID
	t.conn.proxy.trail.Note(audit.NewDecision(&t.conn.party().Caller, t.request, ruling))
	return refusal(t.request, ruling)
}

// outgoing builds what goes upstream from the classified request and the caller's own headers.
func outgoing(r *http.Request, request *gate.Request) *http.Request {
	out := &http.Request{
		Method: request.Method, Host: r.Host, Header: r.Header,
		URL: &url.URL{Host: strings.TrimSuffix(r.URL.Host, ":80"), Opaque: request.Path, RawQuery: request.Query},
	}
	if strings.HasPrefix(request.Path, "//") { // net/url would take that for a host
		out.URL.Opaque = ""
		out.URL.Path, _ = url.PathUnescape(request.Path)
		out.URL.RawPath = request.Path
	}
	if request.Body != "" {
		out.Body, out.ContentLength = io.NopCloser(strings.NewReader(request.Body)), int64(len(request.Body))
	}
	if out.Header["User-Agent"] == nil {
		out.Header["User-Agent"] = nil // keeps net/http from adding its own
	}
	return out
}

// stripHopHeaders removes what concerns one connection only.
func stripHopHeaders(header http.Header) {
	for _, list := range header["Connection"] {
		for name := range strings.SplitSeq(list, ",") {
			header.Del(strings.TrimSpace(name))
		}
	}
	for name := range header {
		switch name {
		case "Connection", "Keep-Alive", "Te", "Trailer", "Upgrade", "Expect", "Proxy-Connection", "Proxy-Authorization":
			delete(header, name)
		}
	}
}
