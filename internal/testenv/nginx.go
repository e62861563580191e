package testenv

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// nginxConfig runs one process in the foreground, with all its files in one folder. The user directive matters only
// when nginx runs as root, where the default names a group that Debian lacks.
const nginxConfig = `daemon off;
master_process off;
user root;
pid nginx.pid;
events {}
http {
	access_log off;
	client_body_temp_path body;
	proxy_temp_path proxy;
	fastcgi_temp_path fastcgi;
	scgi_temp_path scgi;
	uwsgi_temp_path uwsgi;
	server {
		listen %s;
		%s
	}
}
`

// Nginx runs the nginx that scripts/test installed until the test ends, and returns its URL.
// directives are those of its one server block.
func Nginx(t testing.TB, directives string) string {
	t.Helper()
	nginx, err := exec.LookPath(filepath.Join(Root(), ".tools", "nginx", "sbin", "nginx"))
	Need(t, "the nginx that scripts/test installs", err)

	// nginx inherits the socket, so nobody can take the port first and clients need not wait for it to start.
	var plainTCP net.ListenConfig
	plainTCP.SetMultipathTCP(false) // nginx would replace a multipath socket, which is Go's default
	listener, err := plainTCP.Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	must(t, err)
	defer socket.Close()

	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "nginx.conf"),
		fmt.Appendf(nil, nginxConfig, listener.Addr(), directives), 0o600))
	cmd := exec.CommandContext(t.Context(), nginx, "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	cmd.ExtraFiles = []*os.File{socket}
	cmd.Env = append(os.Environ(), "NGINX=3;")
	cmd.Stderr = t.Output()
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test's context kills it
	return "http://" + listener.Addr().String()
}
