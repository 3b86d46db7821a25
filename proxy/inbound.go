package proxy

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/metagate/metagate/internal/gate"
)

// lingerTime lets a caller that is still sending finish, and read why it was refused.
const lingerTime = 500 * time.Millisecond

var (
	errUnreadable = errors.New("the request is not valid HTTP")
	readers       = sync.Pool{New: func() any { return bufio.NewReader(nil) }}
)

// serveHTTP answers a gated caller's requests in turn. net/http parses them, but its Server is not
// used: that keeps 10 KB of buffers through a hold, and starts a goroutine for every request.
func (c *conn) serveHTTP() {
	in := &inbound{conn: c}
	defer in.release()
	for (&turn{presence: presence{conn: c}}).take(in) {
		c.requests++
	}
}

// inbound reads a connection's requests, within the limits of size and time.
type inbound struct {
	conn   *conn
	buffer *bufio.Reader // nil during a hold
	reads  int           // of this request
	room   int
}

func (in *inbound) Read(into []byte) (int, error) {
	c := in.conn
	if in.room <= 0 {
		return 0, io.ErrUnexpectedEOF
	}
	switch in.reads++; {
	case in.reads == 1 && c.requests > 0:
		_ = c.SetReadDeadline(time.Now().Add(idleTimeout))
		c.idle.Store(true)
		defer c.idle.Store(false)
		if c.proxy.stopping.Load() {
			return 0, io.EOF
		}
	case in.reads <= 2: // the second begins the time for all the rest
		_ = c.SetReadDeadline(time.Now().Add(readTimeout))
	}
	n, err := c.Read(into[:min(len(into), in.room)])
	in.room -= n
	return n, err
}

// head reads the next request up to its body. With an error comes the status that refuses it, or
// zero if no request began.
func (in *inbound) head() (*http.Request, int, error) {
	if in.buffer == nil {
		in.buffer = readers.Get().(*bufio.Reader)
		in.buffer.Reset(in)
	}
	in.reads, in.room = 0, gate.MaxHead-in.buffer.Buffered()
	// Some clients end a body with a line break that its length leaves out.
	for {
		first, err := in.buffer.Peek(1)
		if err != nil {
			return nil, 0, err
		}
		if first[0] != '\r' && first[0] != '\n' {
			break
		}
		_, _ = in.buffer.Discard(1)
	}
	r, err := http.ReadRequest(in.buffer)
	switch {
	case err != nil && in.room <= 0:
		return nil, http.StatusRequestHeaderFieldsTooLarge, fmt.Errorf("the request head is larger than %d KiB", gate.MaxHead>>10)
	case err != nil: // its text may quote a header
		return nil, http.StatusBadRequest, errUnreadable
	case r.ProtoMajor != 1:
		return nil, http.StatusHTTPVersionNotSupported, errors.New("the request is not HTTP/1")
	}
	return r, 0, nil
}

// checkForm refuses requests that would make a tunnel, name another host, or read differently
// upstream. It turns an absolute URL into a plain path, whose host the catalogue then checks like
// any Host header.
func checkForm(r *http.Request) (status int, err error) {
	for name := range r.Header {
		if !httpguts.ValidHeaderFieldName(name) { // ReadRequest lets a space through
			return http.StatusBadRequest, errors.New("a header's name is malformed")
		}
	}
	switch {
	case r.Method == http.MethodConnect:
		return http.StatusMethodNotAllowed, errors.New("CONNECT is not allowed")
	case r.Header["Upgrade"] != nil:
		return http.StatusBadRequest, errors.New("an Upgrade is not allowed; use plain HTTP/1.1")
	case !httpguts.ValidHostHeader(r.Host), r.Host == "" && r.ProtoAtLeast(1, 1):
		return http.StatusBadRequest, errors.New("the Host header is missing or malformed")
	case r.Header.Get("Expect") != "" && !expectsContinue(r):
		return http.StatusExpectationFailed, errors.New("only 100-continue can be expected")
	case strings.HasPrefix(r.RequestURI, "/"):
		return 0, nil
	}
	rest, isHTTP := strings.CutPrefix(r.RequestURI, "http://"+r.URL.Host)
	if !isHTTP || !strings.HasPrefix(rest, "/") {
		return http.StatusBadRequest, errors.New("the request line must hold a path")
	}
	r.RequestURI = rest
	return 0, nil
}

func expectsContinue(r *http.Request) bool {
	return httpguts.HeaderValuesContainsToken(r.Header["Expect"], "100-continue")
}

// body reads the request's whole body. With an error comes the status that refuses it.
func (in *inbound) body(r *http.Request) (body []byte, status int, err error) {
	if r.Body == http.NoBody {
		return nil, 0, nil
	}
	if r.ContentLength <= gate.MaxBody {
		if r.ProtoAtLeast(1, 1) && expectsContinue(r) {
			_, _ = io.WriteString(in.conn, "HTTP/1.1 100 Continue\r\n\r\n") // the read meets any error again
		}
		in.reads, in.room = 1, math.MaxInt
		body, err = io.ReadAll(io.LimitReader(r.Body, gate.MaxBody+1))
	}
	if r.ContentLength > gate.MaxBody || len(body) > gate.MaxBody {
		return nil, http.StatusRequestEntityTooLarge, fmt.Errorf("the body is larger than %d KiB", gate.MaxBody>>10)
	}
	if err != nil {
		return nil, http.StatusBadRequest, errors.New("the body is incomplete")
	}
	return body, 0, nil
}

// discardRest reads on for a moment. Closing on unread data would reset a caller that is sending.
func (in *inbound) discardRest() {
	_ = in.conn.CloseWrite()
	_ = in.conn.SetReadDeadline(time.Now().Add(lingerTime))
	_, _ = io.CopyN(io.Discard, in.conn.TCPConn, gate.MaxReply)
}

// rest gives the buffer back, unless the next request is already in it.
func (in *inbound) rest() {
	if in.buffer.Buffered() == 0 {
		in.release()
	}
}

func (in *inbound) release() {
	if in.buffer != nil {
		in.buffer.Reset(nil)
		readers.Put(in.buffer)
		in.buffer = nil
	}
}
