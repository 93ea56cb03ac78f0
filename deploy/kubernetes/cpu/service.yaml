apiVersion: v1
kind: Service
metadata:
  name: headrace
  labels:
    app.kubernetes.io/name: headrace
spec:
  selector:
    app.kubernetes.io/name: headrace
  ports:
    - name: http
      port: 30000
      targetPort: http
      appProtocol: http
