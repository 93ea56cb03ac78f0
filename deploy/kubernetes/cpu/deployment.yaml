apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
  labels:
    app.kubernetes.io/name: headrace
spec:
  # `replicas` is left to the autoscaler, so that applying this again does not undo its work.
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  progressDeadlineSeconds: 2400 # longer than the startup probe allows
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
    spec:
      # The preStop sleep, both timeouts, 30 s for clients to read their replies, and 10 s to spare.
      terminationGracePeriodSeconds: 710
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: headrace
          image: headrace
          args:
            - --model-path=HuggingFaceTB/SmolLM2-360M-Instruct
            - --config=/etc/headrace/keys.yaml # a file, so that no key shows in a list of processes
            - --max-running-requests=16 # what the autoscaler's two ratios are taken over
            - --waiting-timeout=60
            - --running-timeout=600
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: headrace
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 30000
          # The server takes its thread count and the size of its KV pool from these limits.
          resources:
            limits:
              cpu: "4"
              memory: 4Gi
          startupProbe: # half an hour to download and load the model
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe: # fails while paused or draining
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe: # fails only when the engine has stopped or a step is stuck, never from load
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # From SIGTERM on, new requests get a 503. So the pod serves on until the proxies have dropped it.
            preStop:
              sleep:
                seconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: keys
              mountPath: /etc/headrace
              readOnly: true
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: keys
          secret:
            secretName: headrace
            items:
              - key: keys.yaml
                path: keys.yaml
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
